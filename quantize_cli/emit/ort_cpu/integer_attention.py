"""The scores of a long attention from an integer product, one head at a time.

One head's scores stay in the cache between the two products. Queries and keys are few beside the
scores, so their ranges are found in each run, and never across a batch or its padding. The second
product stays in float: in 8 bits, most of a long row's probabilities would round to zero.
"""

import functools
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, remove_unused
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.weights import PAIR_LIMIT
from quantize_cli.plan.attention import PlainAttention, find_attentions

_HIDDEN = np.float32(-1e30)  # Finite, so that a fully masked row gives no NaN.
_LEAST_SPREAD = np.float32(1e-12)
_QUERY_STEP, _QUERY_ZERO = np.float32(1 / 127), np.uint8(128)
_MASKED = np.float32(-1e3)  # A key with a lower bias gets no attention.


def score_in_integers(model: ir.Model, names: Collection[str]) -> None:
    build = Builder(model)

    @functools.cache
    def finite(mask: ir.Value) -> ir.Value:
        return build.op("Max", mask_of_one_head(build, mask), _HIDDEN)

    for name, found in find_attentions(model).items():
        if name in names:
            build.before(found.weighing)
            _rewrite(build, replace(found, mask=found.mask and finite(found.mask)))
    remove_unused(model)


def mask_of_one_head(build: Builder, mask: ir.Value) -> ir.Value:
    if mask.shape is None or len(mask.shape) < 3 or mask.shape[-3] == 1:
        return mask
    return build.op("Slice", mask, *(np.array([number]) for number in (0, 1, -3)))


def _rewrite(build: Builder, found: PlainAttention) -> None:
    keys, spreads = _key_codes(build, operand(found.product, 1), found.mask)
    queries = build.op("Mul", operand(found.product, 0), spreads)
    peaks = build.op("Max", build.reduce("ReduceMax", build.op("Abs", queries), -1), _LEAST_SPREAD)
    codes = build.op("QuantizeLinear", build.op("Div", queries, peaks), _QUERY_STEP, _QUERY_ZERO)
    steps = build.op("Mul", peaks, np.float32(_QUERY_STEP * found.factor / PAIR_LIMIT))
    counted = {"num_outputs": found.heads} if build.opset >= 18 else {}
    parts = (
        build.node("Split", x, outputs=found.heads, axis=1, **counted).outputs
        for x in (codes, steps, keys, operand(found.weighing, 1))
    )
    heads = [_one_head(build, found, *head) for head in zip(*parts, strict=True)]
    build.replace(found.weighing.outputs[0], build.op("Concat", *heads, axis=1))


def _key_codes(build: Builder, keys: ir.Value, mask: ir.Value | None) -> tuple[ir.Value, ir.Value]:
    """Each channel fills half of int8, so that no pair overflows. The queries take its spread.

    Its offset adds the same to every score of a row, which Softmax ignores.
    """
    rows = below = above = build.op("Flatten", keys, axis=3)  # Rows are the fastest to reduce.
    if mask is not None:
        is_shown = build.op("Greater", _for_any_query(build, mask), _MASKED)
        below, above = (
            build.op("Flatten", build.op("Where", is_shown, keys, far), axis=3)
            for far in (-_HIDDEN, _HIDDEN)
        )
    lows = build.reduce("ReduceMin", below, -1)
    spreads = build.op("Sub", build.reduce("ReduceMax", above, -1), lows)
    spreads = build.op("Max", spreads, _LEAST_SPREAD)
    shares = build.op("Div", build.op("Sub", rows, lows), spreads)
    step, lowest = np.float32(1 / PAIR_LIMIT), np.int8(-PAIR_LIMIT // 2)
    # The Clip changes only hidden keys, and shows any reader of the file that none can overflow.
    codes = build.op("Clip", build.op("QuantizeLinear", shares, step, lowest), lowest, -lowest)
    shape = build.op("Shape", keys)
    leading = build.op("Slice", shape, np.array([0]), np.array([2]))
    by_channel = build.op("Concat", leading, np.array([1, -1]), axis=0)
    return build.op("Reshape", codes, shape), build.op("Reshape", spreads, by_channel)


def _for_any_query(build: Builder, mask: ir.Value) -> ir.Value:
    """The highest bias of each key."""
    return build.reduce("ReduceMax", build.op("Add", mask, np.zeros((1, 1), np.float32)), -2)


def _one_head(
    build: Builder,
    found: PlainAttention,
    queries: ir.Value,
    steps: ir.Value,
    keys: ir.Value,
    values: ir.Value,
) -> ir.Value:
    sums = build.op("MatMulInteger", queries, keys, _QUERY_ZERO, np.int8(0))
    scores = build.op("Mul", build.op("Cast", sums, to=ir.DataType.FLOAT.value), steps)
    if found.mask is not None:
        scores = build.op("Add", scores, found.mask)
    return build.op("MatMul", build.op("Softmax", scores, axis=-1), values)
