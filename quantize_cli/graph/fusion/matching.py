"""Recognising the cached self-attention of a decoder that was exported as plain operators.

A match is only likely to be right. The caller shows in float that the rewrite changed no answer.
"""

from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, input_at, is_op, rank
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.masks import HUGE

_SWAP_HEADS = [0, 2, 1, 3]
_REPEATS = ("Reshape", "Expand", "Unsqueeze", "Transpose", "Cast")


class Heads(NamedTuple):
    """Queries or keys, as [batch, heads, tokens, size], before any rotation."""

    value: ir.Value
    angles: tuple[ir.Value, ir.Value] | None
    """The cosines and sines by which the two halves of each head are then rotated."""


class AddedMask(NamedTuple):
    value: ir.Value
    """As it is before each layer cuts it to its own length."""
    is_boolean: bool


class CachedAttention(NamedTuple):
    queries: Heads
    keys: Heads
    values: ir.Value
    caches: tuple[ir.Node, ir.Node]
    """The Concat nodes that append the keys and the values to their pasts."""
    scale: float
    mask: AddedMask
    result: ir.Value
    """[batch, tokens, heads x size]."""


def cached_attention(softmax: ir.Node) -> CachedAttention | None:
    masked = _made_by(softmax.inputs[0], "Add")
    weighing = _weighing(softmax.outputs[0])
    if masked is None or weighing is None or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    scores, scale = _unscaled(operand(masked, 0))
    product, result = _made_by(scores, "MatMul"), _heads_merged(weighing.outputs[0])
    if product is None or result is None:
        return None
    queries, query_scale = _unscaled(operand(product, 0))
    repeated, key_scale = _unscaled(operand(product, 1))
    keys, values = _cache_behind(repeated), _cache_behind(operand(weighing, 1))
    mask = _mask(operand(masked, 1))
    if keys is None or values is None or _depends_on(mask.value, {keys, values, product}):
        return None
    both = _unrotated(queries), _unrotated(operand(keys, 1))
    scale *= query_scale * key_scale
    return CachedAttention(*both, operand(values, 1), (keys, values), scale, mask, result)


def before_split(heads: ir.Value) -> ir.Value | None:
    """The [batch, tokens, heads x size] tensor that was only reshaped into these heads."""
    swap = _made_by(heads, "Transpose")
    is_swap = swap is not None and list(attribute(swap, "perm", ())) == _SWAP_HEADS
    split = _made_by(swap.inputs[0], "Reshape") if swap and is_swap else None
    return operand(split, 0) if split and rank(operand(split, 0)) == 3 else None


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def _scalar(value: ir.Value | None) -> float | None:
    is_one = value is not None and value.const_value is not None and value.const_value.size == 1
    values = constant(value) if is_one else None
    return None if values is None else float(values.item())


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    node = _made_by(value, "Mul", "Div")
    factor = _scalar(node.inputs[1]) if node else None
    if node is None or not factor:
        return value, 1.0
    return operand(node, 0), factor if is_op(node, "Mul") else 1 / factor


def _weighing(weights: ir.Value) -> ir.Node | None:
    """The product with the values, past the zeros that an export puts into fully masked rows."""
    readers = [node for node in weights.consumers() if not is_op(node, "IsNaN")]
    if len(readers) != 1 or weights.is_graph_output():
        return None
    if is_op(readers[0], "Where", "Cast"):
        return _weighing(readers[0].outputs[0])
    return readers[0] if is_op(readers[0], "MatMul") else None


def _heads_merged(heads: ir.Value) -> ir.Value | None:
    for op_type in ("Transpose", "Reshape"):
        readers = [node for node in heads.consumers() if not is_op(node, "Shape")]
        if len(readers) != 1 or not is_op(readers[0], op_type):
            return None
        heads = readers[0].outputs[0]
    return heads


def _cache_behind(value: ir.Value) -> ir.Node | None:
    while repeat := _made_by(value, *_REPEATS):
        value = operand(repeat, 0)
    node = _made_by(value, "Concat")
    appends = node is not None and len(node.inputs) == 2 and attribute(node, "axis") in (-2, 2)
    is_cache = node and appends and operand(node, 0).is_graph_input() and value.is_graph_output()
    return node if is_cache else None


def _mask(added: ir.Value) -> AddedMask:
    choice = _made_by(added, "Where")
    is_boolean = False
    if choice and _scalar(choice.inputs[1]) == 0 and (_scalar(choice.inputs[2]) or 0) < -HUGE:
        added, is_boolean = operand(choice, 0), True
    cut = _made_by(added, "Slice")
    if cut and _scalar(cut.inputs[1]) == 0 and _scalar(input_at(cut, 3)) in (-1, 3):
        added = operand(cut, 0)
    return AddedMask(added, is_boolean)


def _unrotated(heads: ir.Value) -> Heads:
    """From x * cos + concat(-second half, first half) * sin."""
    total = _made_by(heads, "Add")
    straight, turned = (_made_by(x, "Mul") for x in total.inputs) if total else (None, None)
    swapped = _made_by(turned.inputs[0], "Concat") if turned else None
    if straight and turned and swapped and len(swapped.inputs) == 2:
        negated, first = _made_by(swapped.inputs[0], "Neg"), _made_by(swapped.inputs[1], "Slice")
        if negated and first and first.inputs[0] is straight.inputs[0]:
            return Heads(operand(straight, 0), (operand(straight, 1), operand(turned, 1)))
    return Heads(heads, None)


def _depends_on(value: ir.Value, nodes: set[ir.Node]) -> bool:
    seen, pending = set(), [value]
    while pending:
        if (node := pending.pop().producer()) is not None and node not in seen:
            seen.add(node)
            pending += [x for x in node.inputs if x is not None]
    return not seen.isdisjoint(nodes)
