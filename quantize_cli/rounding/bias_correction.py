"""Bias correction, and the choice between nearest rounding and GPTQ, by a layer's real inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.tensors import Array
from quantize_cli.numerics.weights import (
    WeightGrid,
    column_chunks,
    dequantize,
    round_nearest,
    spread_columns,
)

_COLUMNS = 128  # Enough to estimate a layer's error. More only cost time.
_HELD_BACK = 8
"""The last row in this many judges the refinements, which are fitted to the others."""


@dataclass(frozen=True)
class Rounding:
    codes: Array
    bias_change: Array | None
    used_feedback: bool
    sqnr_db: float


def round_blind(matrix: Array, grid: WeightGrid) -> Rounding:
    codes = round_nearest(matrix, grid)
    some = spread_columns(matrix, _COLUMNS)
    signal = _power(matrix[:, :, some])
    noise = _power(dequantize(codes, grid, some) - matrix[:, :, some])
    return Rounding(codes, None, False, decibels(signal, noise))


def round_for_rows(
    matrix: Array,
    grid: WeightGrid,
    rows: Array,
    *,
    positions: int,
    by_row: bool,
    has_bias: bool,
    feedback: Callable[[Array, WeightGrid, Array, int], Array] | None,
    quantize_input: Callable[[Array], Array],
) -> Rounding:
    """Error feedback and bias correction, each kept only if it helps on rows it did not see."""
    weight = _row_weights(rows) if by_row else np.ones((rows.shape[1], 1), np.float32)
    split = rows.shape[1] - max(1, rows.shape[1] // _HELD_BACK)
    share = np.square(weight[:split].T)
    mean = share @ rows[:, :split] / share.sum()
    some = spread_columns(matrix, _COLUMNS)
    exact = rows[:, split:] @ matrix[:, :, some]
    seen = quantize_input(rows[:, split:])

    def noise(codes: Array, corrected: bool) -> float:
        rounded = dequantize(codes, grid, some)
        correction = mean @ (matrix[:, :, some] - rounded) if corrected else 0
        return _power((seen @ rounded + correction - exact) * weight[split:])

    roundings = [round_nearest(matrix, grid)]
    if feedback:
        fitted = (rows[:, :split] - (mean if has_bias else 0)) * weight[:split]
        roundings.append(feedback(matrix, grid, fitted, positions))
    error, which, corrected = min(
        (noise(codes, corrected), which, corrected)
        for which, codes in enumerate(roundings)
        for corrected in {False, has_bias}
    )
    codes, change = roundings[which], None
    if corrected:
        slips = (matrix[:, :, c] - dequantize(codes, grid, c) for c in column_chunks(matrix))
        change = np.concatenate([mean @ slip for slip in slips], axis=2).ravel()
    return Rounding(codes, change, which == 1, decibels(_power(exact * weight[split:]), error))


def _row_weights(rows: Array) -> Array:
    """A few huge tokens must not outvote all the others."""
    size = np.sqrt(np.einsum("grk,grk->r", rows, rows))
    usual = np.median(size) + np.float32(1e-12)
    return np.asarray(usual / np.maximum(size, usual))[:, None]


def _power(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())
