"""Adds channels with zero weights, so that convolutions reach onnxruntime's fast kernel.

That kernel needs a multiple of 16 channels in a depthwise Conv. In any other it needs a multiple
of 4 in and out, and at least 16 out. The model's outputs stay the same.
"""

from dataclasses import dataclass, field

import onnx_ir as ir

from quantize_cli.emit.ort_cpu.integer_conv import (
    CHANNEL_STEP,
    LEAST_OUTPUTS,
    is_dense,
    is_integer,
    longer,
    weight_shape,
)
from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_op, remove_unused
from quantize_cli.graph.rewrite import nodes_of, operand

_DEPTHWISE = 16
_MOST_GROWTH = 4 / 3  # Beyond this, the added work eats the faster kernel's gain.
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
    convs = [node for node in nodes_of(model, "Conv") if is_integer(node)]
    for conv in convs:
        if is_dense(conv) and conv.outputs[0] not in seen:
            region = _region_of(conv.outputs[0])
            seen.update(region.values)
            padded |= _widen(build, region, weight_shape(conv)[0])
    remove_unused(model)
    return padded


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
    elif not (is_op(node, "Conv") and is_integer(node)):
        region.is_closed = False
    elif is_dense(node):
        ends[node] = None
    elif weight_shape(node)[:2] == (attribute(node, "group"), 1):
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
    step = _DEPTHWISE if region.depthwise else CHANNEL_STEP
    wanted = max(width + -width % step, LEAST_OUTPUTS)
    is_even = all(weight_shape(x)[0] == width for x in region.writers)  # One may be broadcast.
    if not (region.is_closed and is_even and width < wanted <= _MOST_GROWTH * width):
        return False
    for conv in (*region.writers, *region.depthwise):
        for index in (1, 2):
            if (value := input_at(conv, index)) is not None:
                conv.replace_input_with(index, longer(build.before(conv), value, 0, wanted))
    for conv in region.depthwise:
        conv.attributes.add(ir.AttrInt64("group", wanted))
    for conv in region.readers:
        conv.replace_input_with(1, longer(build.before(conv), operand(conv, 1), 1, wanted))
    for value in region.values:
        value.shape = None
    return True
