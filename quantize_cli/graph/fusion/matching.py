"""Recognising the cached self-attention of a decoder that was exported as plain operators.

A match is only likely to be right. The caller shows in float that the rewrite changed no answer.
"""

from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.graph.attention import SWAP_HEADS, AttentionNodes, split_into, way_on
from quantize_cli.graph.edit import attribute, input_at, is_op, made_by, rank, scalar
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.masks import HUGE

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


def cached_attention(found: AttentionNodes) -> CachedAttention | None:
    factor, added = found.factor_and_mask() or (1.0, None)
    merging = way_on(found.weighing.outputs[0], "Transpose", "Reshape")
    if added is None or not merging or not _only_weighs(found):
        return None
    queries, *repeated, own_factor = found.operands()
    (keys, values), mask = map(_cache_behind, repeated), _mask(added)
    if keys is None or values is None or _depends_on(mask.value, {keys, values, found.product}):
        return None
    both = _unrotated(queries), _unrotated(operand(keys, 1))
    scale, result = factor * own_factor, merging[-1].outputs[0]
    return CachedAttention(*both, operand(values, 1), (keys, values), scale, mask, result)


def before_split(heads: ir.Value) -> ir.Value | None:
    """The [batch, tokens, heads x size] tensor that was only reshaped into these heads."""
    split = split_into(heads, SWAP_HEADS)
    return whole if split and rank(whole := operand(split[0], 0)) == 3 else None


def _only_weighs(found: AttentionNodes) -> bool:
    """The weights go nowhere else, and change only by the zeros that fill a fully masked row."""
    return all(
        is_op(node, "Softmax", "Where", "Cast")
        and not node.outputs[0].is_graph_output()
        and sum(not is_op(x, "IsNaN") for x in node.successors()) == 1
        for node in (found.softmax, *(node for node, _ in found.to_weighing))
    )


def _cache_behind(value: ir.Value) -> ir.Node | None:
    while repeat := made_by(value, *_REPEATS):
        value = operand(repeat, 0)
    node = made_by(value, "Concat")
    appends = node is not None and len(node.inputs) == 2 and attribute(node, "axis") in (-2, 2)
    is_cache = node and appends and operand(node, 0).is_graph_input() and value.is_graph_output()
    return node if is_cache else None


def _mask(added: ir.Value) -> AddedMask:
    choice = made_by(added, "Where")
    is_boolean = False
    if choice and scalar(choice.inputs[1]) == 0 and (scalar(choice.inputs[2]) or 0) < -HUGE:
        added, is_boolean = operand(choice, 0), True
    cut = made_by(added, "Slice")
    if cut and scalar(cut.inputs[1]) == 0 and scalar(input_at(cut, 3)) in (-1, 3):
        added = operand(cut, 0)
    return AddedMask(added, is_boolean)


def _unrotated(heads: ir.Value) -> Heads:
    """From x * cos + concat(-second half, first half) * sin."""
    total = made_by(heads, "Add")
    straight, turned = (made_by(x, "Mul") for x in total.inputs) if total else (None, None)
    swapped = made_by(turned.inputs[0], "Concat") if turned else None
    if straight and turned and swapped and len(swapped.inputs) == 2:
        negated, first = made_by(swapped.inputs[0], "Neg"), made_by(swapped.inputs[1], "Slice")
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
