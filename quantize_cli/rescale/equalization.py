"""Cross-layer equalization: the groups of tensors whose channels can only be rescaled together.

ReLU, pooling and sums commute with a positive factor on each channel. So a factor folded into the
layers that write a group, and undone in those that read it, changes nothing and costs nothing.
A gated activation commutes too, at the cost of the one Mul that `through_gates.py` adds.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import attribute, input_at, is_constant, is_op, name_of, scalar
from quantize_cli.graph.rewrite import operand
from quantize_cli.graph.self_gates import self_gate
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.placement import clamp_bounds, row_of
from quantize_cli.rescale.group import ChannelGroup
from quantize_cli.rescale.through_attention import path_from_values, path_to_result

_ELEMENTWISE = ("Relu", "LeakyRelu", "Identity", "Neg", "Abs")
_SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_RESHAPES = ("Reshape", "Flatten", "Squeeze")
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_SKIP_NORM = "SkipSimplifiedLayerNormalization"  # onnxruntime's own: a sum, and then its norm.
_SHAPE_ONLY = ("Shape", "Size")
_GATES = ("Sigmoid", "HardSigmoid", "Clip", "Div")  # What a squeeze-and-excite gate ends in.

Gated = Literal["through", "after"] | None
"""Whether a group takes in a gated activation's input, starts at its output, or cannot hold one."""


def find_groups(
    model: ir.Model, layers: Mapping[str, Layer], gated: Gated
) -> Iterator[ChannelGroup]:
    """One for each input of the layers, all of which must be plain products."""
    seen: set[ir.Value] = set()
    order = {node: place for place, node in enumerate(model.graph.all_nodes())}
    for node in order:
        start = node.inputs[0] if node.name in layers else None
        if start is None or start in seen:
            continue
        group = _Walk(layers, start, layers[name_of(node)], gated).group
        group.readers = dict.fromkeys(sorted(group.readers, key=order.__getitem__))
        seen.update(group.axes)
        # Where only its input is rounded, a depthwise Conv need not share its factor with a sum.
        alone = [x for x in group.readers if gated == "after" and layers[name_of(x)].is_depthwise]
        if group.folds and not (alone and len(group.writers) + len(group.gates) > 1):
            yield group
        else:
            yield from _apart(group, alone or [x for x in group.readers if not is_op(x, "Conv")])


def _apart(group: ChannelGroup, readers: Iterable[ir.Node]) -> Iterator[ChannelGroup]:
    """Each tensor that these read, by itself: a Mul in front of them can rescale it."""
    parts: dict[ir.Value, ChannelGroup] = {}
    for reader in readers:
        value = operand(reader, 0)
        alone = ChannelGroup({value: group.axes[value]}, {value: group.widths[value]}, folds=False)
        parts.setdefault(value, alone).readers[reader] = None
    return iter(parts.values())


class _Walk:
    def __init__(
        self, layers: Mapping[str, Layer], start: ir.Value, first: Layer, gated: Gated
    ) -> None:
        self._layers, self._at_gates = layers, gated
        self.group = ChannelGroup({start: _axis(first)}, {start: first.weight.inputs})
        self._pending, self._factors = [start], set[ir.Value]()
        while self._pending:
            self._now = value = self._pending.pop()
            axis, producer = self.group.axes[value], value.producer()
            written = producer is not None and self._written(producer, value, axis)
            read = [self._read(node, index, value, axis) for node, index in value.uses()]
            if not written or not all(read) or value.is_graph_output():
                self.group.folds = False
        self.group.folds &= self._factors.isdisjoint(self.group.axes)

    @property
    def _channels(self) -> int:
        """Of the tensor in hand."""
        return self.group.widths[self._now]

    def _add(self, value: ir.Value | None, axis: int, width: int | None) -> bool:
        if value is None or is_constant(value) or not width:
            return False
        if value not in self.group.axes:
            self.group.axes[value], self.group.widths[value] = axis, width
            self._pending.append(value)
        return (self.group.axes[value], self.group.widths[value]) == (axis, width)

    def _join(self, value: ir.Value | None, axis: int) -> bool:
        """With the same channels as the tensor in hand."""
        if value is None or not self._add(value, axis, self._channels):
            return False
        self.group.links.append((self._now, 0, value))
        return True

    def _join_parts(self, node: ir.Node, axis: int) -> bool:
        """Those of a Concat or a Split, which may hold other channels or the same."""
        ins, outs = list(filter(None, node.inputs)), list(node.outputs)
        whole, parts = (outs[0], ins) if is_op(node, "Concat") else (ins[0], outs)
        if axis != 1 or whole.shape is None:
            return False
        if attribute(node, "axis", 0) % len(whole.shape) != 1:
            return all(self._join(x, axis) for x in (whole, *parts))
        if not all(self._add(x, axis, _dim(x, 1)) for x in (whole, *parts)):
            return False
        starts = np.cumsum([0, *(self.group.widths[x] for x in parts)])
        self.group.links += [(whole, start, x) for start, x in zip(starts, parts, strict=False)]
        return True

    def _through_product(self, node: ir.Node, value: ir.Value) -> bool:
        """A gate's product, where the factor passes by the gate."""
        result, variable = node.outputs[0], [x for x in node.inputs if x and not is_constant(x)]
        for x in variable:
            if (gate := self_gate(x)) and gate.product is node and x.shape is not None:
                self.group.gates[x] = gate
                if self._at_gates == "through":
                    return self._join(x, 1) and self._join(result, 1)
                return self._at_gates == "after" and value is result
        gates = [x for x in variable if _is_gate(x)] if len(variable) == 2 else []
        gates = [x for x in gates if len(gates) == 1 or _is_pooled(x, self._channels)]
        self._factors.update(gates)
        carriers = [x for x in variable if x not in gates]
        is_scaled = scalar(input_at(node, 1)) is not None
        if len(carriers) != 1 or not (is_scaled or (gates and is_op(node, "Mul"))):
            return False
        fits = is_scaled or _dim(carriers[0], 1) == self._channels
        return fits and self._join(carriers[0], 1) and self._join(result, 1)

    def _written(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        layer = self._layers.get(name_of(node))
        if layer is not None:
            self.group.writers[node] = None
            fits = layer.weight.shape[layer.weight.axis] == self._channels
            return fits and _axis(layer) == axis and not layer.weight.shared
        if is_op(node, *_NORMS):
            indices = [i for i in (1, 2) if input_at(node, i) is not None]
            return value is node.outputs[0] and self._absorb(node, indices, axis)
        if node.op_type == _SKIP_NORM:
            return value is node.outputs[0] and self._absorb(node, [2], axis)
        if axis == 1 and is_op(node, "Mul", "Div", "HardSwish"):
            return self._through_product(node, value)
        if (gated := self._gated(node)) is not None:
            return self._join(gated, axis)
        if path := path_to_result(value):
            self.group.passed += path
            return self._across_attention(path, axis)
        if is_op(node, "Mul"):
            return self._absorb(node, [int(is_constant(node.inputs[1]))], axis)
        return self._pass_through(node, value, axis)

    def _read(self, node: ir.Node, index: int, value: ir.Value, axis: int) -> bool:
        layer = self._layers.get(name_of(node))
        if axis == 1 and is_op(node, "Mul", "Div", "HardSwish"):
            return self._through_product(node, value)
        if axis == 1 and (gate := self_gate(value)) and node is gate.first:
            return True
        if self._gated(node) is value:
            return self._join(node.outputs[0], axis)
        if is_op(node, "Reshape") and (path := path_from_values(value)):
            return self._across_attention(path, axis)
        if layer is None:
            return is_op(node, *_SHAPE_ONLY) or self._pass_through(node, value, axis)
        fits = index == 0 and _axis(layer) == axis and layer.weight.inputs == self._channels
        if fits and not layer.weight.shared:
            self.group.readers[node] = None
        return node in self.group.readers

    def _across_attention(self, path: list[ir.Value], axis: int) -> bool:
        ends = path[0], path[-1]
        fits = axis == -1 and all(self._width(x) == self._channels for x in ends)
        return fits and all(self._join(x, axis) for x in ends)

    def _gated(self, node: ir.Node) -> ir.Value | None:
        """In a gated unit, such as SwiGLU, the factor that comes straight from a dense layer."""
        if not is_op(node, "Mul") or any(map(is_constant, node.inputs)):
            return None
        for value in filter(None, node.inputs):
            producer = value.producer()
            layer = self._layers.get(name_of(producer)) if producer else None
            if layer is not None and layer.kind == "dense" and len(value.uses()) == 1:
                return value
        return None

    def _absorb(self, node: ir.Node, indices: list[int], axis: int) -> bool:
        for index in indices:
            value = node.inputs[index]
            if not is_constant(value) or _dim(value) != self._channels:
                return False
            self.group.constants[node, index] = None
        return axis == -1

    def _pass_through(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        source, result = input_at(node, 0), node.outputs[0]
        if is_op(node, "Concat", "Split"):
            return self._join_parts(node, axis)
        if is_op(node, "Add", "Sub", "Sum"):
            fixed = [i for i, x in enumerate(node.inputs) if is_constant(x)]
            joined = [self._join(x, axis) for x in (*node.inputs, result) if not is_constant(x)]
            return all(joined) and (not fixed or self._absorb(node, fixed, axis))
        if source is None or value not in (source, result):
            return False
        if is_op(node, *_RESHAPES):
            before = 1 if _is_pooled(source, self._channels) else -1
            kept = before == 1 or self._width(source) == self._channels
            if not kept or self._width(result) != self._channels:
                return False
            return self._join(source, before) and self._join(result, -1)
        bounds = clamp_bounds(node)
        if bounds is not None and bounds[0] == 0 and not is_op(node, "Relu"):
            self.group.ceilings[result] = bounds[1]
        elif not (is_op(node, *_ELEMENTWISE) or (axis == 1 and _is_spatial(node))):
            return False
        return self._join(source, axis) and self._join(result, axis)

    def _width(self, value: ir.Value) -> int | None:
        readers = (self._layers.get(name_of(node)) for node in value.consumers())
        dense = (layer.weight.inputs for layer in readers if layer and layer.kind == "dense")
        return _dim(value) or next(dense, None)


def _axis(layer: Layer) -> int:
    return 1 if layer.kind == "conv" else -1


def _dim(value: ir.Value | None, axis: int = -1) -> int | None:
    dims = list(value.shape or ()) if value is not None else []
    dim = dims[axis] if len(dims) > max(axis, 0) else None
    return dim if isinstance(dim, int) else None


def _is_gate(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    return _is_gate(node.inputs[0]) if node and row_of(node).moves else is_op(node, *_GATES)


def _is_pooled(value: ir.Value, channels: int) -> bool:
    dims = list(value.shape or ())
    return len(dims) > 2 and dims[1:] == [channels] + [1] * (len(dims) - 2)


def _is_spatial(node: ir.Node) -> bool:
    if not is_op(node, "Resize"):
        return is_op(node, *_SPATIAL)
    before, after = (list(x.shape or ())[1:2] for x in (node.inputs[0], node.outputs[0]) if x)
    cropping = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return bool(before) and before == after and not cropping
