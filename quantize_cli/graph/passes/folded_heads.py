"""Gives attention its axis of heads back, where an export folded it into the batch.

BART, Whisper, CLIP and their relatives multiply [batch x heads, tokens, size], and reshape the
scores to and fro for a mask. Those targets are worked out on every run, and hide the attention
from the rewrites that make it faster.
"""

from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, is_op, rank, remove_unused, sole_reader
from quantize_cli.graph.passes.known_sizes import fold_known_sizes
from quantize_cli.graph.passes.no_ops import remove_no_ops
from quantize_cli.graph.passes.shapes import infer_shapes
from quantize_cli.graph.rewrite import become_identity, nodes_of, operand, swap_last_axes

_MASKING = ("Add", "Max", "Where", "Cast")


class _Folded(NamedTuple):
    product: ir.Node
    key_swap: ir.Node
    steps: list[ir.Node]
    """From the scores to the weights of the values."""
    weighing: ir.Node
    unfolding: ir.Node
    sources: list[ir.Value]
    """The queries, keys and values as [batch, heads, tokens, size]."""


def unfold_heads(model: ir.Model) -> None:
    """Needs known shapes."""
    found = [x for product in nodes_of(model, "MatMul") if (x := _folded_attention(product))]
    if not found:
        return
    for attention in found:
        _unfold(attention)
    remove_no_ops(model)
    remove_unused(model)
    for attention in found:
        _join_swaps(attention.key_swap)
    remove_unused(model)
    fold_known_sizes(model)
    infer_shapes(model)


def _folded_attention(product: ir.Node) -> _Folded | None:
    key_swap = operand(product, 1).producer()
    if key_swap is None or not is_op(key_swap, "Transpose"):
        return None
    queries, keys = _before_fold(operand(product, 0)), _before_fold(operand(key_swap, 0))
    is_swap = list(attribute(key_swap, "perm", ())) == swap_last_axes(3)
    if not (queries and keys and is_swap and sole_reader(key_swap.outputs[0])):
        return None
    *steps, weighing = _up_to_next_product(product, _heads(queries)) or [product]
    values, unfolding = _before_fold(operand(weighing, 1)), sole_reader(weighing.outputs[0])
    if not (steps and values and unfolding and is_op(unfolding, "Reshape")):
        return None
    if len(set(map(_heads, (queries, keys, values, unfolding.outputs[0])))) > 1:
        return None
    return _Folded(product, key_swap, steps, weighing, unfolding, [queries, keys, values])


def _heads(value: ir.Value) -> int | None:
    count = value.shape[1] if value.shape and rank(value) == 4 else None
    return count if isinstance(count, int) else None


def _before_fold(folded: ir.Value) -> ir.Value | None:
    """The [batch, heads, tokens, size] of which this is [batch x heads, tokens, size]."""
    node = folded.producer()
    if node is None or not is_op(node, "Reshape") or rank(folded) != 3:
        return None
    source = operand(node, 0)
    if not (source.shape and folded.shape and (heads := _heads(source))):
        return None
    (batch, _, _, size), (rows, _, width) = source.shape, folded.shape
    is_fixed = isinstance(batch, int) and rows == batch * heads
    keeps_size = isinstance(size, int) and size == width
    return source if keeps_size and (is_fixed or _leads_with(operand(node, 1), heads)) else None


def _leads_with(target: ir.Value, factor: int) -> bool:
    """Whether the first size of a Reshape's target is worked out as some number times this."""
    node = target.producer()
    while node is not None and is_op(node, "Concat", "Unsqueeze", "Reshape", "Cast"):
        node = operand(node, 0).producer()
    numbers = map(constant, node.inputs) if node and is_op(node, "Mul") else ()
    return any(x is not None and x.size == 1 and x.item() == factor for x in numbers)


def _up_to_next_product(product: ir.Node, heads: int | None) -> list[ir.Node]:
    """Empty unless each node on the way would do the same on unfolded scores."""
    nodes, scores, is_folded = [], product.outputs[0], True
    while len(scores.consumers()) == 1 and not (is_folded and scores.is_graph_output()):
        (node,) = scores.consumers()
        nodes.append(node)
        if node.graph is not product.graph:
            break
        if is_op(node, "MatMul"):
            return nodes if is_folded and node.inputs[0] is scores else []
        scores = node.outputs[0]
        if is_op(node, "Reshape"):
            is_folded = rank(scores) == 3
            fits = is_folded or _heads(scores) == heads
        elif is_op(node, "Softmax"):
            fits = attribute(node, "axis", -1) in (-1, 2 if is_folded else 3)
        else:
            fits = is_op(node, *_MASKING) and not is_folded
        if not fits:
            break
    return []


def _unfold(found: _Folded) -> None:
    queries, keys, values = found.sources
    found.product.replace_input_with(0, queries)
    found.key_swap.replace_input_with(0, keys)
    found.key_swap.attributes.add(ir.AttrInt64s("perm", swap_last_axes(4)))
    found.weighing.replace_input_with(1, values)
    for node in (*found.steps, found.unfolding):
        if is_op(node, "Softmax"):
            node.attributes.add(ir.AttrInt64("axis", -1))
        elif is_op(node, "Reshape"):
            become_identity(node, operand(node, 0))


def _join_swaps(swap: ir.Node) -> None:
    """Keys that nothing else reads are transposed once."""
    keys = operand(swap, 0)
    if sole_reader(keys) and (first := keys.producer()) and is_op(first, "Transpose"):
        order = attribute(first, "perm", (3, 2, 1, 0))
        swap.attributes.add(ir.AttrInt64s("perm", [order[axis] for axis in swap_last_axes(4)]))
        swap.replace_input_with(0, operand(first, 0))
