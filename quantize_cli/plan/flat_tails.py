"""The values of a tensor that its activation tells apart. A range need hold no others.

SiLU gives next to 0 for -7 and for -60, yet a range that reaches -60 spends most levels there.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import onnx_ir as ir

from quantize_cli.graph.edit import is_op, name_of
from quantize_cli.graph.fusion.spelled_out import gelu_around
from quantize_cli.graph.rewrite import nodes_of
from quantize_cli.graph.self_gates import hard_sigmoid_span, self_gate

Span: TypeAlias = tuple[float, float]

_GELU = -4, math.inf
_SPANS: Mapping[str, Callable[[ir.Node], Span | None]] = {
    "Sigmoid": lambda _: (-10, 10),  # Further than a gate needs, since small scores are ranked.
    "HardSigmoid": hard_sigmoid_span,
    "Tanh": lambda _: (-4, 4),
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
    return (gate.span[0], math.inf) if (gate := self_gate(x)) else None
