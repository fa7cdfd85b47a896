"""Where a model can be made narrower: the heads of an attention, or a block's inner channels.

A site is found from the layer that reads its units, by following them back to the layers that make
them. It holds only if nothing else sees those tensors, which keeps outputs and caches as they are.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import (
    Builder,
    attribute,
    computed_from,
    input_at,
    is_constant,
    is_op,
    name_of,
    sole_reader,
)
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer, find_layers
from quantize_cli.prune import edits
from quantize_cli.prune.attention import MASK_INPUT
from quantize_cli.prune.axes import links_of, slice_ranges
from quantize_cli.prune.probe import Probe

_STAYS = -1
"""In place of a unit, for a position that belongs to none."""
_POOLS = ("GlobalAveragePool", "ReduceMean")
_BY_CHANNEL = ("AveragePool", "BatchNormalization", "InstanceNormalization", "MaxPool", *_POOLS[:1])
_SPREADING = ("Cast", "Expand", "Not", "Slice", "Transpose", "Where")
"""A mask is followed through these, to where all heads share it. A cache ends the site."""
_CHANNEL_STEPS = 16, 64  # The integer kernels' least tile, and the usual block of 4-bit weights.

Change: TypeAlias = Callable[[Builder, ir.Node, Array], None]


class Edit(NamedTuple):
    node: str
    units: Array
    change: Change
    """It is told which of the positions in `units` are kept."""


class ReadingLayer(NamedTuple):
    layer: Layer
    units: Array
    """Of each input channel."""

    def rows_kept(self, kept: Array) -> Array:
        """Of its weight matrix."""
        return np.tile(np.isin(self.units, [*kept, _STAYS]), self.layer.weight.positions)


@dataclass(frozen=True)
class Site:
    readers: tuple[ReadingLayer, ...]
    """The layer that it is named after, and then any that squeeze and excite."""
    unit: str
    count: int
    edits: tuple[Edit, ...]
    nodes: frozenset[str]
    """Those whose work is in proportion to its width."""

    @property
    def name(self) -> str:
        return self.readers[0].layer.name

    @property
    def depth(self) -> int:
        """The inputs of that layer, and so the least rows that a refit takes."""
        return len(self.readers[0].units) * self.readers[0].layer.weight.positions

    @property
    def widths(self) -> list[int]:
        """The numbers of units that it may keep, from all of them down."""
        step = int(np.clip(2 ** int(math.log2(self.count / 16)), *_CHANNEL_STEPS))
        step = step if self.unit == "channels" else 1
        return [self.count, *range((self.count - 1) // step * step, 0, -step)]


class _Blocked(Exception):
    pass


class _TooFine(Exception):
    """Some operator takes several of these units as one."""


def find_sites(model: ir.Model, probe: Probe) -> list[Site]:
    nodes = {node: place for place, node in enumerate(model.graph)}
    layers = {n: x for n, x in find_layers(model).items() if x.is_product and not x.weight.shared}
    made = (node.outputs[0] for node in nodes if node.name in layers)
    graph = _Graph(nodes, layers, computed_from(model, made).union(layers), probe)
    readers = (x for x in nodes if x.name in layers and layers[name_of(x)].weight.groups == 1)
    return [x for node in readers for x in _site_of(node, graph) if len(x.widths) > 1]


class _Graph(NamedTuple):
    places: Mapping[ir.Node, int]
    layers: Mapping[str, Layer]
    active: frozenset[str]
    """The nodes that compute activations, and not masks or position biases."""
    probe: Probe


def _site_of(node: ir.Node, graph: _Graph) -> Iterator[Site]:
    """With the smallest units that every operator on the way treats apart."""
    width = graph.layers[name_of(node)].weight.inputs
    with contextlib.suppress(_Blocked):
        for size in (x for x in range(1, width // 2 + 1) if width % x == 0):
            with contextlib.suppress(_TooFine):
                yield _Trace(graph).site(node, np.arange(width) // size)
                return


class _Trace:
    def __init__(self, graph: _Graph) -> None:
        self._graph, self._layers, self._probe = graph, graph.layers, graph.probe
        self._units: dict[ir.Value, tuple[int, Array]] = {}
        self._uses: set[tuple[ir.Node, int]] = set()
        self._readers: list[ReadingLayer] = []
        self._edits: list[Edit] = []
        self._done: set[ir.Node] = set()

    def site(self, last: ir.Node, units: Array) -> Site:
        is_conv = self._layers[name_of(last)].kind == "conv"
        self._read_by(last, units)
        self._follow(last, 0, 1 if is_conv else len(self._dims(last.inputs[0])) - 1, units)
        while pending := {x.producer() for x in self._units} - self._done:
            if not pending <= self._graph.places.keys():
                raise _Blocked
            self._visit(max(filter(None, pending), key=self._graph.places.__getitem__))
        if not any(node.name in self._layers for node in self._done):
            raise _Blocked
        mixing = (x for x in self._done if is_op(x, "MatMul", "Attention"))
        count = int(units[-1]) + 1
        unit = "channels" if count == len(units) else "groups"
        unit = "heads" if any(node.name not in self._layers for node in mixing) else unit
        nodes = frozenset(map(name_of, (*self._done, last)))
        return Site(tuple(self._readers), unit, count, tuple(self._edits), nodes)

    def _visit(self, node: ir.Node) -> None:
        self._done.add(node)
        for value in filter(self._units.__contains__, node.outputs):
            self._check_private(value)
        known = [self._units.get(x) for x in node.outputs if x.uses() or x.is_graph_output()]
        axis, units = next(filter(None, known))
        dims = self._dims(node.outputs[0])
        if is_op(node, "Split") and attribute(node, "axis", 0) % len(dims) == axis:
            return self._split(node, axis)
        if not all(x and x[0] == axis and np.array_equal(x[1], units) for x in known):
            raise _Blocked
        layer = self._layers.get(name_of(node))
        if layer and axis == (1 if layer.kind == "conv" else len(dims) - 1):
            return self._layer(node, layer, units)
        # Where heads are folded into the batch, a target can only have worked that size out.
        is_fixed = len(set((self._probe.dims(node.outputs[0]) or ())[axis])) == 1
        if is_op(node, "Reshape", "Expand") and is_fixed:
            self._edit(node, units, partial(edits.set_target, self._probe, axis))
        if is_op(node, "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            return self._follow(node, 0, *self._before_reshape(node, axis, units))
        if is_op(node, "Attention") and axis == (1 if len(dims) == 4 else 2):
            return self._attention(node, axis, units)
        if is_op(node, "Slice") and self._dims(node.inputs[0])[axis] != dims[axis]:
            return self._slice(node, axis, units)
        for index, source_axis in self._passed_on(node, axis).items():
            self._follow(node, index, source_axis, units)

    def _passed_on(self, node: ir.Node, axis: int) -> Mapping[int, int]:
        if is_op(node, *_BY_CHANNEL) and axis == 1:
            return {0: 1} | dict.fromkeys(range(1, len(node.inputs)), 0)
        links = (x for x in links_of(node, self._probe) if (x.output, x.kind) == (axis, "apart"))
        if (link := next(links, None)) is None and not is_op(node, "Expand"):
            raise _Blocked
        return link.inputs if link else {}

    def _follow(self, node: ir.Node, index: int, axis: int, units: Array) -> None:
        value = operand(node, index)
        source = value.producer()
        is_side = source is not None and source.name not in self._graph.active
        is_own = sole_reader(value) is node and is_op(source, *_SPREADING)
        if is_constant(value) or (is_side and not is_own):
            return self._edit(node, units, partial(edits.cut_input, index, axis))
        own_axis, own = self._units.setdefault(value, (axis, units.copy()))
        if own_axis != axis or np.any((own != units) & (np.minimum(own, units) != _STAYS)):
            raise _Blocked
        np.maximum(own, units, out=own)
        self._uses.add((node, index))

    def _check_private(self, value: ir.Value) -> None:
        if value.is_graph_output():
            raise _Blocked
        for node, index in value.uses():
            if (node, index) in self._uses or is_op(node, "Shape"):
                continue
            pooled = node.outputs[0] if is_op(node, *_POOLS) else None
            squeeze = sole_reader(pooled) if pooled is not None else None
            layer = self._layers.get(name_of(squeeze)) if squeeze else None
            axis, units = self._units[value]
            if not (
                squeeze and layer and layer.kind == "conv" and layer.weight.groups == axis == 1
            ):
                raise _Blocked
            self._read_by(squeeze, units)

    def _read_by(self, node: ir.Node, units: Array) -> None:
        layer = self._layers[name_of(node)]
        if layer.weight.inputs != len(units):
            raise _Blocked
        self._readers.append(ReadingLayer(layer, units))
        axis = 1 if layer.kind == "conv" else 1 - layer.weight.axis
        self._edit(node, units, partial(edits.cut_input, 1, axis))

    def _layer(self, node: ir.Node, layer: Layer, units: Array) -> None:
        self._edit(node, units, partial(edits.cut_input, 1, layer.weight.axis))
        if input_at(node, 2) is not None:
            self._edit(node, units, partial(edits.cut_input, 2, 0))
        if (groups := layer.weight.groups) > 1:
            self._edit(node, _regrouped(units, groups), partial(edits.set_count, "group"))
            self._follow(node, 0, 1, _regrouped(units, groups, layer.weight.inputs))

    def _attention(self, node: ir.Node, axis: int, units: Array) -> None:
        if len(node.outputs) > 1 or any(x is not None for x in node.inputs[MASK_INPUT + 1 :]):
            raise _Blocked
        for index, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads")):
            size = self._dims(node.inputs[index])[axis]
            heads = attribute(node, name, size)
            self._follow(node, index, axis, _regrouped(units, heads, size))
            if name in node.attributes:
                self._edit(node, _regrouped(units, heads), partial(edits.set_count, name))
        mask = () if (given := input_at(node, MASK_INPUT)) is None else self._dims(given)
        if len(mask) > 2 and mask[-3] > 1:
            self._follow(node, MASK_INPUT, len(mask) - 3, _regrouped(units, mask[-3]))

    def _split(self, node: ir.Node, axis: int) -> None:
        sizes = [self._dims(x)[axis] for x in node.outputs]
        spare = ((axis, np.full(size, _STAYS)) for size in sizes)
        axes, pieces = zip(*map(self._units.get, node.outputs, spare), strict=True)
        if set(axes) != {axis}:
            raise _Blocked
        self._edit(node, np.concatenate(pieces), partial(edits.set_sizes, sizes))
        self._follow(node, 0, axis, np.concatenate(pieces))

    def _slice(self, node: ir.Node, axis: int, units: Array) -> None:
        source, ranges = operand(node, 0), list((slice_ranges(node) or {}).values())
        if len(ranges) != 1 or None in ranges[0] or ranges[0][2] != 1:
            raise _Blocked
        whole, span = np.full(self._dims(source)[axis], _STAYS), slice(*ranges[0])
        whole[span] = units
        self._follow(node, 0, axis, whole)
        # The other slices of that tensor fill in their own units later.
        shared = self._units.get(source, (axis, whole))[1]
        self._edit(node, shared, partial(edits.set_bounds, span))

    def _before_reshape(self, node: ir.Node, axis: int, units: Array) -> tuple[int, Array]:
        """The input's axis that alone decides each value's unit."""
        before, after = self._dims(node.inputs[0]), self._dims(node.outputs[0])
        stride = math.prod(after[axis + 1 :])
        for own_axis, size in enumerate(before):
            own = math.prod(before[own_axis + 1 :])
            if stride % own == 0 and own * size % (stride * len(units)) == 0:
                return own_axis, units[np.arange(size) * own // stride % len(units)]
            if own % stride == 0 and stride * len(units) % (own * size) == 0:
                spread = units.reshape(-1, size, own // stride)
                if np.all(spread == spread[:1, :, :1]):
                    return own_axis, spread[0, :, 0]
        raise _TooFine

    def _edit(self, node: ir.Node, units: Array, change: Change) -> None:
        self._edits.append(Edit(name_of(node), units, change))

    def _dims(self, value: ir.Value | None) -> list[int]:
        if not (dims := self._probe.dims(value)) or not all(x[-1] for x in dims):
            raise _Blocked
        return [x[-1] for x in dims]


def narrow(build: Builder, nodes: Mapping[str, ir.Node], site: Site, kept: Array) -> None:
    """Takes all other units out of its tensors."""
    for node, units, change in site.edits:
        change(build, nodes[node], np.isin(units, [*kept, _STAYS]))


def _regrouped(units: Array, groups: int, size: int | None = None) -> Array:
    """For an axis of that size with the same groups, each of which must lie in one unit."""
    grouped = units.reshape(groups, -1)
    if np.any(grouped != grouped[:, :1]):
        raise _TooFine
    return np.repeat(grouped[:, 0], (size or groups) // groups)
