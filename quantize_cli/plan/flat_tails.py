"""The values of a tensor that its activation tells apart. A range need hold no others.

SiLU gives next to 0 for -7 and for -60, yet a range that reaches -60 spends most levels there.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, is_op, name_of, sole_reader
from quantize_cli.graph.fusion.spelled_out import gelu_around
from quantize_cli.graph.rewrite import nodes_of
from quantize_cli.plan.placement import clamp_bounds

Span: TypeAlias = tuple[float, float]

_SILU_FLAT = -7.0  # From here on it is under 0.007, and an 8-bit gate is exactly 0.
_GELU = -4, math.inf


def _hard_sigmoid(node: ir.Node) -> Span:
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    return (-offset / slope, (1 - offset) / slope) if slope > 0 else (-math.inf, math.inf)


_SPANS: Mapping[str, Callable[[ir.Node], Span]] = {
    "Sigmoid": lambda _: (-10, 10),  # Further than a gate needs, since small scores are ranked.
    "HardSigmoid": _hard_sigmoid,
    "Tanh": lambda _: (-4, 4),
    "HardSwish": lambda _: (-3, math.inf),
    "Gelu": lambda _: _GELU,
}


def telling_spans(model: ir.Model) -> dict[str, Span]:
    values = (x for node in model.graph.all_nodes() for x in node.outputs)
    spans = {x: span for x in values if (span := _span_of(x))}
    for erf in nodes_of(model, "Erf"):
        if (found := gelu_around(erf)) and len(found[0].consumers()) == 2:
            spans[found[0]] = _GELU
    return {name_of(x): span for x, span in spans.items() if not x.is_graph_output()}


def _span_of(x: ir.Value) -> Span | None:
    match [node for node in x.consumers() if not is_op(node, "Shape")]:
        case [only] if is_op(only, *_SPANS):
            return _SPANS[only.op_type](only)
        case [one, other]:
            gate, product = (other, one) if is_op(one, "Mul") else (one, other)
            low = _closing_point(gate, product) if is_op(product, "Mul") else None
            return None if low is None else (low, math.inf)
    return None


def _closing_point(gate: ir.Node, product: ir.Node) -> float | None:
    """Where x times a gate of x has fallen to 0."""
    after = sole_reader(gate.outputs[0])
    if after is product and is_op(gate, "Sigmoid", "HardSigmoid"):
        return _SILU_FLAT if is_op(gate, "Sigmoid") else _hard_sigmoid(gate)[0]
    if after is None or not is_op(gate, "Add") or sole_reader(after.outputs[0]) is not product:
        return None
    offset, bounds = constant(gate.inputs[1]), clamp_bounds(after)
    closes = offset is not None and offset.size == 1 and bounds is not None and bounds[0] == 0
    return -float(offset.item()) if closes and offset is not None else None
