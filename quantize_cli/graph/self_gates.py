"""Activations that multiply a tensor by a gate of itself: SiLU, and hard-swish in any spelling."""

from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, input_at, is_op, scalar, sole_reader

_SIGMOID = -7.0, 7.0  # Beyond these, SiLU is within 0.007 of 0 or x, and an 8-bit gate is flat.


class SelfGate(NamedTuple):
    first: ir.Node
    """The node that reads the tensor on the gate's branch. A HardSwish is its own product too."""
    product: ir.Node
    span: tuple[float, float]
    """The values at which the gate is shut, and wide open."""


def self_gate(x: ir.Value) -> SelfGate | None:
    """Where nothing else reads the tensor."""
    match [node for node in x.consumers() if not is_op(node, "Shape")]:
        case [only] if is_op(only, "HardSwish"):
            return SelfGate(only, only, (-3, 3))
        case [one, other]:
            first, product = (other, one) if is_op(one, "Mul") else (one, other)
            last, span = _gate(first)
            after = sole_reader(last.outputs[0])
            if after is not None and is_op(after, "Div", "Mul") and scalar(after.inputs[1]):
                after = sole_reader(after.outputs[0])
            if span and after is product and is_op(product, "Mul"):
                return SelfGate(first, product, span)
    return None


def hard_sigmoid_span(node: ir.Node) -> tuple[float, float] | None:
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    return (-offset / slope, (1 - offset) / slope) if slope > 0 else None


def _gate(first: ir.Node) -> tuple[ir.Node, tuple[float, float] | None]:
    """Its last node, and its span."""
    clip, offset = sole_reader(first.outputs[0]), scalar(input_at(first, 1))
    if clip is not None and is_op(first, "Add") and is_op(clip, "Clip") and offset is not None:
        low, high = (scalar(input_at(clip, index)) for index in (1, 2))
        return clip, (-offset, high - offset) if low == 0 and high else None
    if is_op(first, "HardSigmoid"):
        return first, hard_sigmoid_span(first)
    return first, _SIGMOID if is_op(first, "Sigmoid") else None
