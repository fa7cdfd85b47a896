"""Cross-layer equalization: the groups of tensors whose channels can only be rescaled together.

ReLU, pooling and sums commute with a positive factor on each channel. So a factor folded into the
layers that write a group, and undone in those that read it, changes nothing and costs nothing.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, input_at, is_constant, is_op, name_of
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.placement import clamp_bounds
from quantize_cli.rescale.through_attention import path_from_values, path_to_result

_ELEMENTWISE = ("Relu", "LeakyRelu", "Identity", "Neg", "Abs")
_SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_RESHAPES = ("Reshape", "Flatten", "Squeeze")
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_SKIP_NORM = "SkipSimplifiedLayerNormalization"  # onnxruntime's own: a sum, and then its norm.
_SHAPE_ONLY = ("Shape", "Size")


@dataclass
class ChannelGroup:
    channels: int
    axes: dict[ir.Value, int] = field(default_factory=dict)
    """Each tensor's channel axis: 1 or -1."""
    readers: dict[ir.Node, None] = field(default_factory=dict)
    writers: dict[ir.Node, None] = field(default_factory=dict)
    constants: dict[tuple[ir.Node, int], None] = field(default_factory=dict)
    """Inputs, with channels last, that are to be divided by the factor."""
    ceilings: dict[ir.Value, float] = field(default_factory=dict)
    """Outputs of ReLU6 and its like: only channels that stay under the limit may grow."""
    passed: list[ir.Value] = field(default_factory=list)
    """Tensors inside an attention, which change too but hold their channels on two axes."""
    folds: bool = True


def find_groups(model: ir.Model, layers: Mapping[str, Layer]) -> Iterator[ChannelGroup]:
    """One for each input of the layers, all of which must be plain products."""
    seen: set[ir.Value] = set()
    order = {node: place for place, node in enumerate(model.graph.all_nodes())}
    for node in order:
        start = node.inputs[0] if node.name in layers else None
        if start is None or start in seen:
            continue
        group = _Walk(layers, start, layers[name_of(node)]).group
        group.readers = dict.fromkeys(sorted(group.readers, key=order.__getitem__))
        seen.update(group.axes)
        if group.folds:
            yield group
        else:
            yield from _apart(group)


def _apart(group: ChannelGroup) -> Iterator[ChannelGroup]:
    """Each tensor that dense layers read, by itself: a Mul in front of them can rescale it."""
    parts: dict[ir.Value, ChannelGroup] = {}
    for reader in group.readers:
        value = reader.inputs[0]
        if value is not None and not is_op(reader, "Conv"):
            part = parts.setdefault(value, ChannelGroup(group.channels, {value: -1}, folds=False))
            part.readers[reader] = None
    return iter(parts.values())


class _Walk:
    def __init__(self, layers: Mapping[str, Layer], start: ir.Value, first: Layer) -> None:
        self._layers = layers
        self.group = ChannelGroup(first.weight.inputs)
        self._pending: list[ir.Value] = []
        self._join(start, _axis(first))
        while self._pending:
            value = self._pending.pop()
            axis, producer = self.group.axes[value], value.producer()
            written = producer is not None and self._written(producer, value, axis)
            read = [self._read(node, index, value, axis) for node, index in value.uses()]
            if not written or not all(read) or value.is_graph_output():
                self.group.folds = False

    def _join(self, value: ir.Value | None, axis: int) -> bool:
        if value is None or is_constant(value):
            return False
        if value not in self.group.axes:
            self.group.axes[value] = axis
            self._pending.append(value)
        return self.group.axes[value] == axis

    def _written(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        layer = self._layers.get(name_of(node))
        if layer is not None:
            self.group.writers[node] = None
            fits = layer.weight.shape[layer.weight.axis] == self.group.channels
            return fits and _axis(layer) == axis and not layer.weight.shared
        if is_op(node, *_NORMS):
            indices = [i for i in (1, 2) if input_at(node, i) is not None]
            return value is node.outputs[0] and self._absorb(node, indices, axis)
        if node.op_type == _SKIP_NORM:
            return value is node.outputs[0] and self._absorb(node, [2], axis)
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
        if self._gated(node) is value:
            return self._join(node.outputs[0], axis)
        if is_op(node, "Reshape") and (path := path_from_values(value)):
            return self._across_attention(path, axis)
        if layer is None:
            return is_op(node, *_SHAPE_ONLY) or self._pass_through(node, value, axis)
        fits = index == 0 and _axis(layer) == axis and layer.weight.inputs == self.group.channels
        if fits and not layer.weight.shared:
            self.group.readers[node] = None
        return node in self.group.readers

    def _across_attention(self, path: list[ir.Value], axis: int) -> bool:
        ends = path[0], path[-1]
        fits = axis == -1 and all(self._width(x) == self.group.channels for x in ends)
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
            if not is_constant(value) or _last_dim(value) != self.group.channels:
                return False
            self.group.constants[node, index] = None
        return axis == -1

    def _pass_through(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        source, result = input_at(node, 0), node.outputs[0]
        if is_op(node, "Add", "Sub", "Sum"):
            fixed = [i for i, x in enumerate(node.inputs) if is_constant(x)]
            joined = [self._join(x, axis) for x in (*node.inputs, result) if not is_constant(x)]
            return all(joined) and (not fixed or self._absorb(node, fixed, axis))
        if source is None or value not in (source, result):
            return False
        if is_op(node, *_RESHAPES):
            before = 1 if _is_pooled(source, self.group.channels) else -1
            kept = before == 1 or self._width(source) == self.group.channels
            if not kept or self._width(result) != self.group.channels:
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
        return _last_dim(value) or next(dense, None)


def _axis(layer: Layer) -> int:
    return 1 if layer.kind == "conv" else -1


def _last_dim(value: ir.Value | None) -> int | None:
    dim = value.shape[-1] if value is not None and value.shape else None
    return dim if isinstance(dim, int) else None


def _is_pooled(value: ir.Value, channels: int) -> bool:
    dims = list(value.shape or ())
    return len(dims) > 2 and dims[1:] == [channels] + [1] * (len(dims) - 2)


def _is_spatial(node: ir.Node) -> bool:
    if not is_op(node, "Resize"):
        return is_op(node, *_SPATIAL)
    before, after = (list(x.shape or ())[1:2] for x in (node.inputs[0], node.outputs[0]) if x)
    cropping = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return bool(before) and before == after and not cropping
