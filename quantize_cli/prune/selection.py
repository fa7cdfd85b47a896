"""The branch that scores the tokens and picks those to keep. It has no weights."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder
from quantize_cli.numerics.masks import SOFT_MASK
from quantize_cli.prune.attention import Mask
from quantize_cli.prune.lengths import Length, as_operand, integers, positions, size_of

HIDDEN_BELOW = SOFT_MASK + 1
"""Masks hide a key with -10000 or less, or with what an accelerator's has been softened to. No
position bias does that for every query."""

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64
_NO_SCORE, _LEAST_DISTANCE, _TIE_STEP = np.float32(-1), np.float32(1e-4), np.float32(3e-7)


@dataclass(frozen=True)
class Policy:
    shares: Sequence[Fraction]
    """For each selection. Exact, because in floating point 0.28 x 25 rounds up to 8."""
    score: str
    keep_first: bool
    keep_order: bool
    merge: bool = False


@dataclass(frozen=True)
class KeptTokens:
    indices: ir.Value
    """[batch, length]: the old position of each token that is kept."""
    length: Length
    thinning: ir.Value
    """[batch or 1, 1]: the number of real tokens before, divided by that after."""


def real_tokens(builder: Builder, masks: Sequence[Mask], weights: ir.Value) -> ir.Value | None:
    """[batch, tokens]: whether any query may see the token. None without masks."""
    if not masks:
        return None
    batch = builder.op("Concat", size_of(builder, weights, 0), integers(1, 1, 1), axis=0)
    seen = [_seen_keys(builder, mask, batch) for mask in masks]
    return functools.reduce(functools.partial(builder.op, "And"), seen)


def _seen_keys(builder: Builder, mask: Mask, batch: ir.Value) -> ir.Value:
    level = builder.op("Cast", builder.op("Expand", mask.value, batch), to=_FLOAT)
    if mask.kind in ("subtracted", "hides"):
        level = builder.op("Neg", level)
    level = builder.reduce("ReduceMax", builder.reduce("ReduceMax", level, 2, 0), 1, 0)
    threshold = {"shows": 0.5, "hides": -0.5}.get(mask.kind, HIDDEN_BELOW)
    return builder.op("Greater", level, np.float32(threshold))


def select_tokens(
    builder: Builder,
    weights: ir.Value,
    real: ir.Value | None,
    length: Length,
    policy: Policy,
    step: int = 0,
    distances: ir.Value | None = None,
) -> KeptTokens:
    """Choose among `length` tokens by attention `weights` of [batch, heads, queries, keys].

    Where the others will be merged, `distances` are the squared ones between the tokens.
    """
    places = positions(builder, length)
    first = builder.op("Equal", places, first_token(builder, real))
    scores = _scores(builder, weights, real, first, policy.score)
    if distances is not None:
        # Of exact copies, the earlier stands in for the later.
        later = builder.op("Mul", builder.op("Cast", places, to=_FLOAT), _TIE_STEP)
        scores = builder.op("Div", scores, builder.op("Add", later, np.float32(1)))
        hosts = builder.op("Where", first, _NO_SCORE, scores) if policy.keep_first else scores
        hosts = hosts if real is None else builder.op("Where", real, hosts, _NO_SCORE)
        scores = _loss_if_merged(builder, scores, hosts, distances)
    if policy.keep_first:
        scores = builder.op("Where", first, np.float32(np.finfo(np.float32).max), scores)
    kept = _share_of(builder, length, policy.shares[step])
    if real is None:
        indices = builder.node("TopK", scores, as_operand(kept), outputs=2).outputs[1]
        thinning = _ratio(builder, length, kept)
    else:
        count = builder.reduce("ReduceSum", builder.op("Cast", real, to=_INT), 1)
        quota = _share_of(builder, count, policy.shares[step])
        scores = builder.op("Where", real, scores, _NO_SCORE)
        ranking = builder.node("TopK", scores, as_operand(length), outputs=2).outputs[1]
        ranks = _ranks_to_keep(builder, kept, count, quota)
        indices = builder.op("GatherElements", ranking, ranks, axis=1)
        thinning = _ratio(builder, count, quota)
    if policy.keep_order:
        indices = builder.op("TopK", indices, as_operand(kept), outputs=2, largest=0)
    return KeptTokens(indices, kept, thinning)


def first_token(builder: Builder, real: ir.Value | None) -> ir.Value:
    """The position of the first real token, which is not 0 if the padding is on the left."""
    if real is None:
        return builder.const(np.int64(0))
    return builder.op("ArgMax", builder.op("Cast", real, to=_FLOAT), axis=1)


def _scores(
    builder: Builder, weights: ir.Value, real: ir.Value | None, first: ir.Value, score: str
) -> ir.Value:
    if real is None and score == "first-token":
        weights = builder.op("Slice", weights, integers(0), integers(1), integers(2))
    votes = builder.op("Cast", builder.reduce("ReduceSum", weights, 1, 0), to=_FLOAT)
    if real is not None:
        voters = builder.op("Unsqueeze", first if score == "first-token" else real, integers(2))
        # Not a product: the row of a padded query may be NaN.
        votes = builder.op("Where", voters, votes, np.float32(0))
    return builder.reduce("ReduceSum", votes, 1, 0)


def _loss_if_merged(
    builder: Builder, scores: ir.Value, hosts: ir.Value, distances: ir.Value
) -> ir.Value:
    """A token is missed little, however much attention it gets, if one like it gets more.

    Every value keeps a modest range, since an accelerator rounds these too.
    """
    own, other = (builder.op("Unsqueeze", x, integers(n)) for x, n in ((scores, 1), (hosts, 2)))
    farthest = builder.reduce("ReduceMax", builder.reduce("ReduceMax", distances, 2), 1)
    farthest = builder.op("Max", farthest, _LEAST_DISTANCE)
    to_better = builder.op("Where", builder.op("Greater", other, own), distances, farthest)
    gap = builder.op("Div", builder.reduce("ReduceMin", to_better, 1), farthest)
    gap = builder.op("Abs", builder.op("Squeeze", gap, integers(1)))
    return builder.op("Mul", builder.op("Sqrt", scores), gap)


def _share_of(builder: Builder, count: Length, share: Fraction) -> Length:
    if isinstance(count, int):
        return math.ceil(count * share)
    scaled = builder.op("Mul", count, np.int64(share.numerator))
    rounded_up = builder.op("Add", scaled, np.int64(share.denominator - 1))
    return builder.op("Div", rounded_up, np.int64(share.denominator))


def _ranks_to_keep(builder: Builder, kept: Length, count: ir.Value, quota: Length) -> ir.Value:
    """Each sample's best `quota` real tokens, then padding, which ranks from `count` on.

    A sample so keeps what it would keep alone, and its mask hides the spare slots. There is always
    enough padding, since a longer sequence never drops fewer tokens.
    """
    slots = positions(builder, kept)
    padding = builder.op("Add", slots, builder.op("Sub", count, as_operand(quota)))
    return builder.op("Where", builder.op("Less", slots, as_operand(quota)), slots, padding)


def _ratio(builder: Builder, before: Length, after: Length) -> ir.Value:
    above, below = (builder.op("Cast", as_operand(x), to=_FLOAT) for x in (before, after))
    ratio = builder.op("Div", above, builder.op("Max", below, np.float32(1)))
    return builder.op("Reshape", ratio, integers(-1, 1))
