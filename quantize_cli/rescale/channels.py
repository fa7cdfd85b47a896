"""Chooses a rescaling for every group of channels, by SmoothQuant or cross-layer equalization."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.rows import RowSample
from quantize_cli.drivers.tapping import Pass
from quantize_cli.graph.edit import Builder, is_op, name_of, remove_unused
from quantize_cli.graph.passes.duplicates import merge_duplicates
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.affine import Grid, exact_factors
from quantize_cli.numerics.rotation import RUN
from quantize_cli.numerics.weights import spread_columns
from quantize_cli.plan.choose import weight_format
from quantize_cli.plan.costs import CostModel, per_token_values
from quantize_cli.plan.draft import Draft
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.tied_weights import table_mirrors
from quantize_cli.plan.types import Plan
from quantize_cli.rescale.equalization import Gated, find_groups
from quantize_cli.rescale.fold import fold_scale, fold_shift
from quantize_cli.rescale.group import ChannelGroup
from quantize_cli.rescale.profile import profile
from quantize_cli.rescale.shift_sites import shift_sites
from quantize_cli.rescale.smoothquant import Consumer, Extremes, Prices, Rescaling, choose_rescaling
from quantize_cli.rescale.through_gates import pass_gates, telling
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track

_ROWS, _COLUMNS = 320, 128
"""Of each layer, to estimate its error. More costs time for every strength that is tried."""
_EXCHANGE = 3e-3
"""The relative error that is worth the time of one more average layer."""
_MADE_UP_EXCHANGE = 15 * _EXCHANGE
"""Made-up samples are trusted with the glaring cases only."""
_VOCABULARY_HEAD = 16
"""Scaling this many times more outputs than inputs back is slow enough to leave to the floor."""


@dataclass(frozen=True)
class Setup:
    draft: Draft
    strengths: Sequence[float]
    per_token: bool
    costs: CostModel
    made_up: bool
    gated: Gated

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """The plain products that will compute in integers."""
        layers, choices = self.draft.layers, self.draft.choices
        return {
            n: x
            for n, x in layers.items()
            if x.is_product and choices[n].spec.is_integer and not choices[n].spec.floating
        }

    @cached_property
    def plan(self) -> Plan:
        return self.draft.widest_plan()

    @cached_property
    def tied(self) -> Mapping[str, str]:
        return table_mirrors(self.draft.layers)

    @cached_property
    def price_of_a_value(self) -> float:
        """The relative error that is worth passing one value through one more node."""
        mean_parameters = sum(x.parameters for x in self.layers.values()) / len(self.layers)
        exchange = _MADE_UP_EXCHANGE if self.made_up else _EXCHANGE
        return exchange * self.costs.elementwise / mean_parameters


def rescale_channels(setup: Setup, run: Pass) -> Draft:
    draft, model = setup.draft, setup.draft.model.clone()
    # Tensors that the user has referred to must keep their values.
    fixed = {x for name in draft.overrides.tensors for x in (name, setup.plan.shared.get(name))}
    groups = [
        group
        for group in find_groups(model, setup.layers, setup.gated)
        if group.readers and not any(name_of(value) in fixed for value in _changed(group))
    ]
    channels = {
        name_of(value): (group.axes[value], group.widths[value])
        for group in groups
        for value in (*_inputs(group), *_upstream(group, setup), *group.ceilings)
    }
    readers = (setup.layers[name_of(node)] for group in groups for node in group.readers)
    rows = RowSample(readers, _ROWS, range(len(run.feeds)))
    extremes = profile(draft.model, channels, rows, run)

    distinct = {_leaders(group, setup): group for group in reversed(groups)}
    chosen = ordered_map(
        lambda g: _choose(g, setup, rows, extremes), list(distinct.values()), run.machine.threads
    )
    found = dict(zip(distinct, track(chosen, "smoothing", len(distinct)), strict=True))
    rescalings = [(group, found[_leaders(group, setup)]) for group in groups]
    readers_of = [
        (node, rescaling.of(group.places[operand(node, 0)]))
        for group, rescaling in rescalings
        for node in group.readers
    ]
    builder, sites = Builder(model), [shift_sites(group) for group in groups]
    scaled = [(group, scale) for group, (scale, *_) in rescalings if scale is not None]
    for group, factors in scaled:
        fold_scale(group, factors, builder)
    spans = dict(x for group, scale in scaled for x in pass_gates(group, scale, extremes, builder))
    # Shifts come last, because one may add a bias that no group knows of.
    for (group, (scale, shift, *_)), found_sites in zip(rescalings, sites, strict=True):
        if shift is not None:
            fold_shift(group, found_sites, shift, scale, builder)
    remove_unused(model)
    if any(layer.follows for layer in draft.layers.values()):
        merge_duplicates(model)  # Branch copies were rescaled alike, each into a copy of its own.
        remove_unused(model)
    counts = Counter(
        "equalization" if is_op(node, "Conv") else "smoothing"
        for node, rescaling in readers_of
        if rescaling.scale is not None or rescaling.shift is not None
    )
    sure = frozenset(name_of(node) for node, rescaling in readers_of if rescaling.per_token)
    return replace(
        draft.rewritten(model, counts),
        per_token=sure,
        spans=spans,
        errors={name_of(node): r.errors for node, r in readers_of if r.errors},
        needless_if_rotated={
            name_of(node): r.scale
            for node, r in readers_of
            if r.is_needless_if_rotated and r.scale is not None
        },
        rescalings={name_of(node): (r.scale, r.shift) for node, r in readers_of},
    )


def _changed(group: ChannelGroup) -> list[ir.Value]:
    return [*group.axes, *group.passed, *(site.node.outputs[0] for site in shift_sites(group))]


def _leaders(group: ChannelGroup, setup: Setup) -> frozenset[str]:
    """The same for a group and its branch copy, which are rescaled alike to keep one weight."""
    readers = (setup.layers[name_of(node)] for node in group.readers)
    return frozenset(layer.follows or layer.name for layer in readers)


def _inputs(group: ChannelGroup) -> list[ir.Value]:
    return list(dict.fromkeys(node.inputs[0] for node in group.readers if node.inputs[0]))


def _upstream(group: ChannelGroup, setup: Setup) -> list[ir.Value]:
    read = set(_inputs(group))
    return [
        value for value in group.axes if value.name in setup.plan.calibrated and value not in read
    ]


def _choose(
    group: ChannelGroup, setup: Setup, sample: RowSample, extremes: Mapping[str, Extremes]
) -> Rescaling:
    upstream = _upstream(group, setup)
    if any(x.name not in extremes for x in (*_inputs(group), *upstream, *group.ceilings)):
        return Rescaling()
    fmt, readers = setup.draft.format, []
    for node in group.readers:
        layer, source = setup.layers[name_of(node)], operand(node, 0)
        if (rows := sample.of(layer)) is None:
            return Rescaling()
        matrix = layer.weight.matrix()
        some = np.ascontiguousarray(matrix[:, :, spread_columns(matrix, _COLUMNS)])
        form = weight_format(layer, setup.draft.choices[layer.name].spec, fmt)
        readers.append(
            Consumer(
                rows,
                some,
                layer.weight.positions,
                # Columns are evened out afterwards, where the target has no scale for each.
                replace(form, per_tensor=fmt.per_tensor),
                telling(group, source, extremes),
                group.places[source],
                layer.kind == "dense",
                layer.name in setup.tied,
                # Biases are corrected only from real samples.
                layer.kind == "dense" and layer.takes_bias and not setup.made_up,
            )
        )
    # A channel may grow to half of its ceiling, which leaves room for data not yet seen.
    room = [
        2 * telling(group, x, extremes).high.max(axis=0) / limit
        for x, limit in group.ceilings.items()
    ]
    least = np.minimum(np.max(room, axis=0), 1) if room else None
    inherited = [telling(group, value, extremes) for value in upstream]
    grid = Grid(fmt.simulated_bits or fmt.precision.input_bits, fmt.target.symmetric)
    prices = _prices(group, setup)
    found = choose_rescaling(readers, inherited, least, prices, setup.strengths, grid)
    if prices.per_token is not None:
        found = _with_errors(found, group, readers, prices, grid)
    if found.scale is None or setup.gated != "through" or not group.gates:
        return found
    return found._replace(scale=exact_factors(found.scale))


def _with_errors(
    found: Rescaling, group: ChannelGroup, readers: Sequence[Consumer], prices: Prices, grid: Grid
) -> Rescaling:
    def error(rescaling: Rescaling, per_token: bool = True, rotated: bool = False) -> float:
        form = rescaling._replace(per_token=per_token)
        return sum(reader.measure(form, grid, rotated) for reader in readers) / len(readers)

    errors = {"int8": error(found, per_token=False), "per-token": error(found)}
    if group.channels % RUN or any(reader.tied for reader in readers):
        return found._replace(errors=errors)
    has_node = not group.folds and found.scale is not None and found.shift is None
    smoothed = error(found, rotated=True)
    bare = error(Rescaling(), rotated=True) if has_node else np.inf
    is_needless = bare < smoothed + prices.scale / len(readers)
    errors["rotated"] = bare if is_needless else smoothed
    return found._replace(errors=errors, is_needless_if_rotated=is_needless)


def _prices(group: ChannelGroup, setup: Setup) -> Prices:
    dense = not any(is_op(node, "Conv") for node in (*group.readers, *group.writers))
    inputs = _inputs(group)
    alone = dense and len(inputs) == 1
    # Zeros after a ReLU are exact, and a shift would spoil that.
    shifts = alone and not group.folds and not is_op(inputs[0].producer(), "Relu")
    one_pass = setup.price_of_a_value
    over_inputs = one_pass * group.channels
    readers = [setup.layers[name_of(node)] for node in group.readers]
    outputs = sum(layer.parameters for layer in readers) / group.channels
    tokens = alone and setup.per_token and outputs < _VOCABULARY_HEAD * group.channels
    gated = sum(group.widths[gate.product.outputs[0]] for gate in group.gates.values())
    new_biases = over_inputs * sum(not x.takes_bias for x in readers)
    shift = 0 if alone and shift_sites(group) else over_inputs if shifts else None
    return Prices(
        scale=one_pass * gated if group.folds else over_inputs,
        shift=None if shift is None else shift + new_biases,
        per_token=one_pass * per_token_values(group.channels, outputs) if tokens else None,
    )
