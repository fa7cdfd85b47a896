"""One model's heads, channels and tokens: what can be cut, and the model for any cuts."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from quantize_cli.calibrate.collect import collect
from quantize_cli.calibrate.rows import RowSample
from quantize_cli.drivers.driver import Driver
from quantize_cli.errors import InputError
from quantize_cli.graph.edit import name_of
from quantize_cli.numerics.tensors import Feed
from quantize_cli.prune.cuts import Cuts, Pruned
from quantize_cli.prune.probe import Probe, probe_job
from quantize_cli.prune.residuals import Join, join_after
from quantize_cli.prune.sites import Site, find_sites
from quantize_cli.prune.tokens import default_layers, layer_numbers, prune_tokens, self_attention
from quantize_cli.prune.widths import Surgery
from quantize_cli.prune.work import Work
from quantize_cli.recipe.options import REFIT_ROWS, PruneOptions
from quantize_cli.result import KeptWidth

_LEAST_PART = 0.002  # Of the work. A smaller site, such as a classifier's head, is left whole.
_MOST_VALUES = 1 << 28  # Of one layer's rows.


@dataclass(frozen=True)
class Pruner:
    model: ir.Model
    options: PruneOptions
    driver: Driver
    sample: Feed
    """A typical one, whose sizes decide where the work lies."""
    fit: Sequence[Feed] = ()
    given: int = 0
    """How many samples there are in all, to say how many would do."""
    keeps_layers: bool = False
    """Whether options name layers, so that none may go altogether."""

    @cached_property
    def probe(self) -> Probe:
        return probe_job(self.model, self.sample, self.driver)

    @cached_property
    def attentions(self) -> list[ir.Node]:
        with contextlib.suppress(InputError):
            return [x.product for x in self_attention(self.model.graph, self.probe)]
        return []

    def token_layers(self, parts: int) -> tuple[int, ...]:
        """As asked, or one after each part. With no attention, pruning the first says why."""
        count, asked = len(self.attentions), self.options.prune_layers
        return layer_numbers(asked or default_layers(count, parts), count) if count else (1,)

    @cached_property
    def _found(self) -> dict[str, Site]:
        return {site.name: site for site in find_sites(self.model, self.probe)}

    @cached_property
    def work(self) -> Work:
        return Work(self.model, self.probe, self._found, self.attentions)

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {n: x for n, x in self._found.items() if self.work.part(n) >= _LEAST_PART}

    @cached_property
    def surgery(self) -> Surgery:
        """On the sites that have a sampled row for each input."""
        layers = [reader.layer for site in self.sites.values() for reader in site.readers]
        run = self.driver.tapping(self.model, self.fit, "sampling rows")
        most = max(REFIT_ROWS, *(2 * site.depth for site in self.sites.values()))
        rows = RowSample(layers, most, range(len(run.feeds)), _MOST_VALUES)
        collect(self.model, (), run, rows)
        counts = {name: rows.count(site.readers[0].layer) for name, site in self.sites.items()}
        short = [name for name, site in self.sites.items() if counts[name] < site.depth]
        if 2 * sum(map(self.work.part, short)) > sum(map(self.work.part, self.sites)):
            site = self.sites[max(short, key=self.work.part)]
            needed = math.ceil(1.2 * self.given * site.depth / max(counts[site.name], 1))
            raise InputError(
                f"--prune-width needs {site.depth:,} rows, such as tokens or pixels, to refit "
                f"{site.name}, and the {len(self.fit):,} samples that it may fit give "
                f"{counts[site.name]:,}. Give about {needed:,} samples, "
                f"and --samples {needed} to read them all."
            )
        sites = {name: x for name, x in self.sites.items() if name not in short}
        return Surgery(self.model, sites, self._joins(), rows, self.driver.machine.threads)

    def _joins(self) -> dict[str, Join]:
        nodes, joins = {name_of(node): node for node in self.model.graph}, dict[str, Join]()
        for name, site in () if self.keeps_layers else self.sites.items():
            join = join_after(nodes[name], site.readers[0].layer, self.probe)
            # Tokens are pruned at numbered attentions. A bottleneck's two sites share a layer.
            is_numbered = site.unit == "heads" and self.options.prune_tokens is not None
            is_alone = site.nodes & self.sites.keys() == {name}
            joins |= {name: join} if join and is_alone and not is_numbered else {}
        return joins

    def pruned(self, cuts: Cuts) -> Pruned:
        found = Pruned(self.surgery.narrowed(cuts.widths) if cuts.widths else self.model)
        if cuts.tokens:
            feed = self.driver.calls(found.model, [self.sample])[0]
            found = prune_tokens(found.model, self.options, feed, self.driver.machine, cuts.tokens)
        if not cuts.widths:
            return found
        sites = self.sites.items()
        widths = (KeptWidth(n, x.unit, cuts.widths.get(n, x.count), x.count) for n, x in sites)
        share = self.work.share(Cuts(cuts.widths), list(self.sites))
        return replace(found, widths=tuple(widths), width_share=share)
