"""Adds channels with zero weights, so that convolutions reach onnxruntime's fast kernel.

That kernel needs a multiple of 16 channels in a depthwise Conv. In any other it needs a multiple
of 4 in and out, and at least 16 out. The model's outputs stay the same.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_op, remove_unused
from quantize_cli.graph.rewrite import nodes_of, operand

_DEPTHWISE, _DENSE, _LEAST_OUTPUTS = 16, 4, 16
_MOST_GROWTH = 4 / 3  # Beyond this, the added work eats the faster kernel's gain.
_LARGEST_STEM = 7 * 7  # A larger kernel cuts patches, and its product is efficient as it is.
_BY_CHANNEL = (
    *("QuantizeLinear", "DequantizeLinear", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh"),
    *("HardSigmoid", "HardSwish", "MaxPool", "AveragePool", "GlobalAveragePool"),
)
_JOINS = ("Add", "Mul", "Sum")


@dataclass
class _Region:
    """Tensors that must have the same channels, between the convolutions that mix them."""

    values: dict[ir.Value, None] = field(default_factory=dict)
    writers: dict[ir.Node, None] = field(default_factory=dict)
    depthwise: dict[ir.Node, None] = field(default_factory=dict)
    readers: dict[ir.Node, None] = field(default_factory=dict)
    is_closed: bool = True
    """Whether nothing else sees the number of channels."""


def pad_channels(model: ir.Model) -> bool:
    """Returns whether any were added."""
    build, seen, padded = Builder(model), set[ir.Value](), False
    convs = [node for node in nodes_of(model, "Conv") if _is_integer(node)]
    for conv in convs:
        if _is_dense(conv) and conv.outputs[0] not in seen:
            region = _region_of(conv.outputs[0])
            seen.update(region.values)
            padded |= _widen(build, region, _shape(conv)[0])
    for conv in filter(_is_stem, convs):
        _add_input_channel(build.before(conv), conv)
        padded = True
    remove_unused(model)
    return padded


def _is_integer(conv: ir.Node) -> bool:
    steps = [operand(conv, index).producer() for index in (0, 1)]
    if not all(is_op(step, "DequantizeLinear") for step in steps):
        return False
    zero_point = input_at(_dequantize(conv, 0), 2)
    has_bytes = zero_point is not None and zero_point.dtype == ir.DataType.UINT8
    return has_bytes and _codes(conv).dtype == ir.DataType.INT8 and _codes(conv).is_initializer()


def _codes(conv: ir.Node) -> ir.Value:
    return operand(_dequantize(conv, 1), 0)


def _dequantize(conv: ir.Node, index: int) -> ir.Node:
    step = operand(conv, index).producer()
    assert step is not None
    return step


def _shape(conv: ir.Node) -> tuple[int, ...]:
    tensor = _codes(conv).const_value
    assert tensor is not None
    return tuple(tensor.shape.numpy())


def _is_dense(conv: ir.Node) -> bool:
    return bool(attribute(conv, "group", 1) == 1)


def _is_stem(conv: ir.Node) -> bool:
    outputs, inputs, *kernel = _shape(conv)
    fits = outputs >= _LEAST_OUTPUTS and outputs % _DENSE == 0 and np.prod(kernel) <= _LARGEST_STEM
    return bool(fits and inputs == _DENSE - 1 and _is_dense(conv))


def _region_of(start: ir.Value) -> _Region:
    region, pending = _Region(), [start]
    while pending:
        if (value := pending.pop()) in region.values:
            continue
        region.values[value] = None
        region.is_closed &= not value.is_graph_output()
        pending += _across(value.producer(), region, region.writers)
        for node, index in value.uses():
            region.is_closed &= node.graph is value.graph and (not index or is_op(node, *_JOINS))
            pending += _across(node, region, region.readers)
    return region


def _across(node: ir.Node | None, region: _Region, ends: dict[ir.Node, None]) -> list[ir.Value]:
    """The tensors on both sides of a node that keeps channels apart. Any other ends the region."""
    if node is None or len(node.outputs) > 1:
        region.is_closed = False
    elif is_op(node, *_BY_CHANNEL):
        return [operand(node, 0), node.outputs[0]]
    elif is_op(node, *_JOINS):
        return [*(x for x in node.inputs if x and not _is_scalar(x)), node.outputs[0]]
    elif not (is_op(node, "Conv") and _is_integer(node)):
        region.is_closed = False
    elif _is_dense(node):
        ends[node] = None
    elif _shape(node)[:2] == (attribute(node, "group"), 1):
        region.depthwise[node] = None
        return [operand(node, 0), node.outputs[0]]
    else:
        region.is_closed = False
    return []


def _is_scalar(value: ir.Value) -> bool:
    step = value.producer()
    values = constant(step.inputs[0] if step and is_op(step, "DequantizeLinear") else value)
    return values is not None and values.size == 1


def _widen(build: Builder, region: _Region, width: int) -> bool:
    step = _DEPTHWISE if region.depthwise else _DENSE
    wanted = max(width + -width % step, _LEAST_OUTPUTS)
    is_even = all(_shape(conv)[0] == width for conv in region.writers)  # One may be broadcast.
    if not (region.is_closed and is_even and width < wanted <= _MOST_GROWTH * width):
        return False
    for conv in (*region.writers, *region.depthwise):
        for index in (1, 2):
            if (value := input_at(conv, index)) is not None:
                conv.replace_input_with(index, _longer(build.before(conv), value, 0, wanted))
    for conv in region.depthwise:
        conv.attributes.add(ir.AttrInt64("group", wanted))
    for conv in region.readers:
        conv.replace_input_with(1, _longer(build.before(conv), operand(conv, 1), 1, wanted))
    for value in region.values:
        value.shape = None
    return True


def _longer(build: Builder, value: ir.Value, axis: int, size: int) -> ir.Value:
    """A weight or a bias, with zeros added along an axis."""
    step = value.producer()
    stored, *parameters = (constant(x) for x in (step.inputs if step else [value]))
    assert stored is not None
    ends = [(0, (size - length) * (place == axis)) for place, length in enumerate(stored.shape)]
    if step is None:
        return build.const(np.pad(stored, ends))
    longer = (np.pad(x, ends[:1], "edge") if x is not None and x.ndim else x for x in parameters)
    return build.op("DequantizeLinear", np.pad(stored, ends), *longer, axis=0)


def _add_input_channel(build: Builder, conv: ir.Node) -> None:
    """Kernels then sum pairs within each position, which pair-safe weights allow for too."""
    codes, *parameters = _dequantize(conv, 0).inputs
    ends = np.zeros((2, len(_shape(conv))), np.int64)
    ends[1, 1] = 1
    wider = build.op("Pad", codes, ends.ravel())
    conv.replace_input_with(0, build.op("DequantizeLinear", wider, *parameters))
    conv.replace_input_with(1, _longer(build, operand(conv, 1), 1, _DENSE))
