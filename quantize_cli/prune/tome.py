"""Token merging, after ToMe: each dropped token is folded into the kept token most like it.

A plain background draws much of the attention only because it has many tokens. Dropping them hands
that share to the rest, which harms more than the loss of their content does. So a kept token
becomes the mean of those it stands for, and counts for them in later softmaxes and sums.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, input_at, is_op
from quantize_cli.graph.rewrite import operand
from quantize_cli.prune.attention import MASK_INPUT
from quantize_cli.prune.lengths import integers, positions, size_of
from quantize_cli.prune.selection import KeptTokens, first_token

_FLOAT = ir.DataType.FLOAT
_LAST_RESORT, _NEVER = np.float32(-1e30), np.float32(-1e35)
_NOWHERE = np.int64(-1)
ATTENTION_POWER = 0.8
"""In a Softmax, n merged tokens count as n to this power. Their mean is more typical than any of
them, and at the full count it draws more attention than they did together."""


@dataclass(frozen=True)
class Merge:
    homes: ir.Value
    """[batch, tokens]: the place among the kept tokens that each goes to."""
    shares: ir.Value
    """[batch, kept, tokens]: each token's part in each kept token. Rows sum to one."""
    counts: ir.Value
    """[batch, 1, kept]: how many of the original tokens each stands for."""


def merge_dropped(
    builder: Builder,
    features: ir.Value,
    real: ir.Value | None,
    selection: KeptTokens,
    earlier: Merge | None,
    spare_first: bool,
) -> Merge:
    """`features` are [batch, tokens, width]. Padding is merged with nothing."""
    indices, slots = selection.indices, positions(builder, selection.length)
    kept = builder.op(
        "GatherND", features, builder.op("Unsqueeze", indices, integers(2)), batch_dims=1
    )
    # The nearest k to x is the one with the largest x.k - k.k / 2.
    offset = builder.op("Mul", builder.reduce("ReduceSumSquare", kept, 2, 0), np.float32(-0.5))
    if spare_first:
        first = builder.op("Equal", indices, first_token(builder, real))
        offset = builder.op("Where", first, _LAST_RESORT, offset)
    if real is not None:
        offset = builder.op(
            "Where", builder.op("GatherElements", real, indices, axis=1), offset, _NEVER
        )
    products = builder.op("MatMul", features, builder.op("Transpose", kept, perm=[0, 2, 1]))
    nearness = builder.op("Add", products, builder.op("Unsqueeze", offset, integers(1)))
    homes = builder.op("ArgMax", nearness, axis=2, keepdims=0)
    if real is not None:
        homes = builder.op("Where", real, homes, _NOWHERE)
    own = builder.op("Expand", slots, builder.op("Shape", indices))
    homes = builder.op("ScatterElements", homes, indices, own, axis=1)

    column, row = (builder.op("Unsqueeze", x, integers(1)) for x in (slots, homes))
    parts = builder.op("Cast", builder.op("Equal", column, row), to=_FLOAT)
    if earlier is not None:
        parts = builder.op("Mul", parts, earlier.counts)
    totals = builder.reduce("ReduceSum", parts, 2)
    counts = builder.op("Transpose", totals, perm=[0, 2, 1])
    return Merge(homes, builder.op("Div", parts, totals), counts)


def features_of(builder: Builder, context: ir.Value, rank: int) -> ir.Value:
    """An attention's result as [batch, tokens, width], with the heads side by side."""
    if rank == 4:
        by_token = builder.op("Transpose", context, perm=[0, 2, 1, 3])
        context = builder.op("Reshape", by_token, integers(0, 0, -1))
    return builder.op("Cast", context, to=_FLOAT)


def averaged(
    builder: Builder, merge: Merge, value: ir.Value, rank: int, keep_length: bool
) -> ir.Value:
    """`value` has its batch first, and its tokens on the last axis but one.

    A mean of unlike vectors is shorter than they are, so later layers would move it too far.
    `keep_length` gives it their mean length.
    """
    shares = merge.shares
    if rank > 3:
        shares = builder.op("Unsqueeze", shares, integers(*range(1, rank - 2)))
    shares = _typed_like(builder, shares, value)
    result = builder.op("MatMul", shares, value)
    if keep_length:
        wanted = builder.op("MatMul", shares, builder.reduce("ReduceL2", value, -1))
        least = _typed_like(builder, builder.const(np.float32(1e-12)), value)
        length = builder.op("Max", builder.reduce("ReduceL2", result, -1), least)
        result = builder.op("Mul", result, builder.op("Div", wanted, length))
    result.type = value.type
    return result


def count_in(builder: Builder, counts: ir.Value, node: ir.Node, axis: int, rank: int) -> None:
    """Make a Softmax, a sum or a mean along `axis` count each token for all that it stands for."""
    x = operand(node, 0)
    builder.before(node)
    if is_op(node, "Softmax"):
        counts = _attention_bias(builder, counts)
    elif is_op(node, "ReduceMean"):
        counts = builder.op("Div", counts, builder.reduce("ReduceMean", counts, 2))
    shape = integers(0, *(-1 if other == axis else 1 for other in range(1, rank)))
    counts = _typed_like(builder, builder.op("Reshape", counts, shape), x)
    node.replace_input_with(0, builder.op("Add" if is_op(node, "Softmax") else "Mul", x, counts))


def count_in_attention(builder: Builder, counts: ir.Value, node: ir.Node) -> None:
    """The same for an Attention operator, whose only way in is its mask."""
    builder.before(node)
    bias = builder.op("Unsqueeze", _attention_bias(builder, counts), integers(1))
    mask = input_at(node, MASK_INPUT)
    if mask is not None and mask.dtype == ir.DataType.BOOL:
        bias, mask = builder.op("Where", mask, bias, np.finfo(np.float32).min), None
    bias = _typed_like(builder, bias, operand(node, 0))
    if mask is not None:
        bias = builder.op("Add", mask, bias)
    # onnxruntime does not broadcast a mask over the queries.
    queries = builder.op("Concat", size_of(builder, operand(node, 0), -2), integers(1), axis=0)
    node.resize_inputs(MASK_INPUT + 1)
    node.replace_input_with(MASK_INPUT, builder.op("Expand", bias, queries))


def _attention_bias(builder: Builder, counts: ir.Value) -> ir.Value:
    return builder.op("Mul", builder.op("Log", counts), np.float32(ATTENTION_POWER))


def _typed_like(builder: Builder, x: ir.Value, model: ir.Value) -> ir.Value:
    return x if model.dtype in (None, _FLOAT) else builder.op("Cast", x, to=model.dtype)
