"""Models with fewer heads and channels, whose remaining weights make up for the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.rows import RowSample
from quantize_cli.graph.edit import Builder, name_of, remove_unused
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.rewrite import set_constant
from quantize_cli.graph.store import stash
from quantize_cli.numerics.surgeon import Moments, moments_of, removal_order, without_inputs
from quantize_cli.numerics.tensors import Array
from quantize_cli.prune.residuals import Join, bypass
from quantize_cli.prune.sites import ReadingLayer, Site, narrow
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track

Widths: TypeAlias = Mapping[str, int]
"""The units that each site keeps. One that is not named keeps all."""


class Ranking(NamedTuple):
    order: Array
    """A site's units, from the first to go."""
    errors: Array
    """At its output, by the number of units that are gone."""
    moments: list[list[ir.TensorProtocol]]
    """Of each reader's inputs."""


@dataclass(frozen=True)
class Surgery:
    model: ir.Model
    sites: Mapping[str, Site]
    joins: Mapping[str, Join]
    """Of the sites that may go altogether."""
    rows: RowSample
    threads: int
    ordering: Callable[[Moments, Array, Array], tuple[Array, Array]] = removal_order
    _refits: dict[tuple[str, int, int], tuple[ir.TensorProtocol, Array]] = field(
        default_factory=dict
    )

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        found = ordered_map(self._ranked, self.sites.values(), self.threads)
        found = iter(track(found, "ranking heads and channels", len(self.sites)))
        return dict(zip(self.sites, found, strict=True))

    def _ranked(self, site: Site) -> Ranking:
        (layer, units), moments = site.readers[0], list(map(self._moments, site.readers))
        rows = np.tile(units, layer.weight.positions)
        order, errors = self.ordering(moments[0], layer.weight.matrix()[0], rows)
        return Ranking(order, errors, [list(map(stash, x)) for x in moments])

    def _moments(self, reader: ReadingLayer) -> Moments:
        layer, rows = reader.layer, self.rows.of(reader.layer)
        rows = np.zeros((1, layer.weight.inputs), np.float32) if rows is None else rows[0]
        return moments_of(rows, layer.takes_bias)

    def errors(self, name: str) -> dict[int, float]:
        """For each width that the site may have, from all of it down."""
        site, errors = self.sites[name], self.rankings[name].errors
        return {x: errors[site.count - x] for x in (*site.widths, *[0] * (name in self.joins))}

    def narrowed(self, widths: Widths) -> ir.Model:
        model, sites = self.model.clone(), [self.sites[name] for name in widths]
        build, nodes = Builder(model), {name_of(node): node for node in model.graph}
        kept = {x.name: self.rankings[x.name].order[x.count - widths[x.name] :] for x in sites}
        readers = [(site, place) for site in sites for place in range(len(site.readers))]

        def refitted(which: tuple[Site, int]) -> tuple[ir.TensorProtocol, Array]:
            site, place = which
            if (key := (site.name, place, widths[site.name])) not in self._refits:
                seen = Moments(*(x.numpy() for x in self.rankings[site.name].moments[place]))
                reader = site.readers[place]
                weight, rows = reader.layer.weight, reader.rows_kept(kept[site.name])
                weights, shift = without_inputs(seen, weight.matrix()[0], rows)
                self._refits[key] = stash(weight.from_matrix(weights[None])), shift
            return self._refits[key]

        # All weights are refitted before any is cut, since a layer may belong to two sites.
        refits = ordered_map(refitted, readers, self.threads)
        for (site, place), (weights, shift) in zip(readers, refits, strict=True):
            layer = site.readers[place].layer
            bias = shift + (layer.bias.tensor.numpy() if layer.bias else 0)
            if not (widths[site.name] or place):
                bypass(build, nodes, self.joins[site.name], layer, bias)
            set_constant(build, nodes[layer.name], 1, weights.numpy())
            if layer.takes_bias:
                node, index = (layer.bias.node, layer.bias.index) if layer.bias else (layer.name, 2)
                set_constant(build, nodes[node], index, bias)
        for site in (x for x in sites if widths[x.name]):
            narrow(build, nodes, site, kept[site.name])
        remove_unused(model)
        return prepare(model, rewrite=False)
