"""A short pass over a few samples, for the choices that come before calibration."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.collect import observe
from quantize_cli.calibrate.rows import RowSample
from quantize_cli.drivers.tapping import Pass
from quantize_cli.numerics.masks import HUGE
from quantize_cli.numerics.padding import real_tokens
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.plan.layers import Layer
from quantize_cli.rescale.smoothquant import Extremes, rows_to_fit
from quantize_cli.support.lazy import evenly

_VOCABULARY = 1000  # A table with this many rows holds words, and not positions or token types.


def profile(
    model: ir.Model, channels: Mapping[str, tuple[int, int]], rows: RowSample, run: Pass
) -> dict[str, Extremes]:
    """Each channel's extremes, given each tensor's (axis, count). Fills `rows` as well."""

    def summarise(index: int, taps: Feed) -> tuple[dict[str, Extremes | None], Any]:
        found = {name: _extremes(taps[name], *channels[name]) for name in channels if name in taps}
        return found, rows.pick(index, taps)

    extremes: dict[str, Extremes] = {}
    turns: Counter[str] = Counter()
    for found, picked in observe(model, [*channels, *rows.tensors], run, summarise):
        rows.add(picked)
        for name, new in found.items():
            if new is None:
                continue
            # Until a second sample comes, the first stands for both halves.
            low, high, seen = extremes.get(name, new._replace(rows=0))
            half = turns[name] % 2
            if turns[name] == 1:
                low[half], high[half] = new.low[half], new.high[half]
            np.fmin(low[half], new.low[half], out=low[half])
            np.fmax(high[half], new.high[half], out=high[half])
            extremes[name] = Extremes(low, high, seen + new.rows)
            turns[name] += 1
    return extremes


def _extremes(x: Array, axis: int, channels: int) -> Extremes | None:
    if axis == 1 and x.ndim > 2 and x.shape[1] == channels:
        x = x.reshape(len(x), channels, -1) if x.size else x
    elif axis == -1 and x.size % channels == 0:
        x = x.reshape(-1, channels, 1)
    else:
        return None
    if x.size == 0:
        return None
    low, high = x.min(axis=(0, 2)), x.max(axis=(0, 2))
    if not (low.min() > -HUGE and high.max() < HUGE):
        x = np.where(np.abs(x) < HUGE, x, 0)
        low, high = x.min(axis=(0, 2)), x.max(axis=(0, 2))
    return Extremes(np.stack([low, low]), np.stack([high, high]), x.size // channels)


def enough_of(feeds: Sequence[Feed], least: int, layers: Iterable[Layer]) -> Sequence[Feed]:
    """`least` of them, or as many short texts as a close fit needs, if there are that many."""
    widths = [x.weight.inputs for x in layers if x.kind == "dense"]
    wanted, count = rows_to_fit(statistics.median_low(widths or [0])), least
    while widths and (rows := sum(map(_tokens, some := evenly(feeds, count)))) > 0:
        if rows >= wanted:
            return some
        if count >= len(feeds):
            break
        count = math.ceil(count * wanted / rows)
    return evenly(feeds, least)


def _tokens(feed: Feed) -> int:
    """0 for a sample that is not text."""
    if (real := real_tokens(feed)) is not None:
        return int(real.sum())
    is_text = all(x.dtype.kind in "iub" for x in feed.values())
    return max((x.size for x in feed.values() if x.ndim == 2 and is_text), default=0)


def made_up_text(layers: Iterable[Layer], feeds: Sequence[Feed], seed: int) -> list[Feed]:
    """Random tokens, if the model reads text: its outliers come from its weights, not the words."""
    tables = (x for x in layers if x.kind == "table")
    sizes = {x.input: x.weight.shape[0] for x in tables if x.weight.shape[0] >= _VOCABULARY}
    rng = np.random.default_rng(seed)
    return [
        {
            name: rng.integers(sizes[name], size=x.shape).astype(x.dtype) if name in sizes else x
            for name, x in feed.items()
        }
        for feed in (feeds if sizes else ())
    ]
