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
_LAST_RESORT, _NEVER = np.float32(1e30), np.float32(1e35)
_NOWHERE = np.int64(-1)


@dataclass(frozen=True)
class Merge:
    homes: ir.Value
    """[batch, tokens]: the place among the kept tokens that each goes to."""
    shares: ir.Value
    """[batch, kept, tokens]: each token's part in each kept token. Rows sum to one."""
    counts: ir.Value
    """[batch, 1, kept]: how many of the original tokens each stands for."""


def squared_distances(builder: Builder, features: ir.Value) -> ir.Value:
    """[batch, tokens, tokens], from [batch, tokens, width]."""
    turned = builder.op("Transpose", features, perm=[0, 2, 1])
    products = builder.op("MatMul", builder.op("Mul", features, np.float32(-2)), turned)
    column = builder.reduce("ReduceSumSquare", features, 2)
    row = builder.op("Transpose", column, perm=[0, 2, 1])
    return builder.op("Add", builder.op("Add", products, column), row)


def merge_dropped(
    builder: Builder,
    distances: ir.Value,
    real: ir.Value | None,
    selection: KeptTokens,
    earlier: Merge | None,
    spare_first: bool,
) -> Merge:
    """Padding is merged with nothing."""
    indices, slots = selection.indices, positions(builder, selection.length)
    hosts = builder.op("Unsqueeze", indices, integers(2))
    homes = builder.op("GatherND", distances, hosts, batch_dims=1)
    if spare_first:
        first = builder.op("Unsqueeze", first_token(builder, real), integers(-1))
        homes = builder.op("Where", builder.op("Equal", hosts, first), _LAST_RESORT, homes)
    if real is not None:
        is_real = builder.op("GatherElements", real, indices, axis=1)
        homes = builder.op("Where", builder.op("Unsqueeze", is_real, integers(2)), homes, _NEVER)
    homes = builder.op("ArgMin", homes, axis=1, keepdims=0)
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
        counts = builder.op("Log", counts)
    elif is_op(node, "ReduceMean"):
        counts = builder.op("Div", counts, builder.reduce("ReduceMean", counts, 2))
    shape = integers(0, *(-1 if other == axis else 1 for other in range(1, rank)))
    counts = _typed_like(builder, builder.op("Reshape", counts, shape), x)
    node.replace_input_with(0, builder.op("Add" if is_op(node, "Softmax") else "Mul", x, counts))


def count_in_attention(builder: Builder, counts: ir.Value, node: ir.Node) -> None:
    """The same for an Attention operator, whose only way in is its mask."""
    builder.before(node)
    bias = builder.op("Unsqueeze", builder.op("Log", counts), integers(1))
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


def _typed_like(builder: Builder, x: ir.Value, model: ir.Value) -> ir.Value:
    return x if model.dtype in (None, _FLOAT) else builder.op("Cast", x, to=model.dtype)
