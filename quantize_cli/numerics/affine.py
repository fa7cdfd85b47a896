"""Affine quantization, rounding and saturating exactly as ONNX's QuantizeLinear does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_cli.numerics.tensors import Array

SMALLEST_SCALE = 1e-18
"""Products of two scales, as a bias needs, stay normal float32 numbers."""

FLOATS: Mapping[int, Any] = {8: ir.DataType.FLOAT8E4M3FN.numpy(), 16: np.float16}
"""The narrow floating-point type of each width."""
LARGEST_FLOAT = {8: 448, 16: 65504}
FLOAT8_DB = 31.5  # Four significant bits, whatever the values' spread.


@dataclass(frozen=True)
class Grid:
    """The integers that a tensor is mapped to. A symmetric grid is signed, with zero point 0."""

    bits: int = 8
    symmetric: bool = False
    floating: bool = False
    """Whether the codes are small floats instead, which are symmetric."""

    @property
    def lowest(self) -> int:
        if self.floating:
            return -self.highest
        return -(1 << (self.bits - 1)) if self.symmetric else 0

    @property
    def highest(self) -> int:
        if self.floating:
            return LARGEST_FLOAT[self.bits]
        return (1 << (self.bits - self.symmetric)) - 1

    def fit(self, low: float, high: float) -> tuple[float, int]:
        """The scale and zero point that cover a range, widened to include zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        span = max(-low, high) if self.symmetric else high - low
        scale = float(np.float32(max(span / self.highest, SMALLEST_SCALE)))
        return scale, 0 if self.symmetric else round(-low / scale)


def quantize(x: Array, scale: Array | float, zero_point: Array | int, grid: Grid) -> Array:
    """The integer codes, as floats. `scale` and `zero_point` broadcast against `x`."""
    if grid.floating:
        return nearest_float(x / np.asarray(scale, np.float32), grid.bits)
    codes = np.rint(x / np.asarray(scale, np.float32)) + np.asarray(zero_point, np.float32)
    return np.asarray(np.clip(codes, grid.lowest, grid.highest))


def nearest_float(x: Array, bits: int) -> Array:
    largest = LARGEST_FLOAT[bits]
    return np.asarray(np.clip(x, -largest, largest).astype(FLOATS[bits]), np.float32)


def fake_quantize(x: Array, scale: Array | float, zero_point: Array | int, grid: Grid) -> Array:
    codes = quantize(x, scale, zero_point, grid) - np.asarray(zero_point, np.float32)
    return np.asarray(codes * np.asarray(scale, np.float32))


def decibels(signal: float, noise: float) -> float:
    """Signal power over noise power, kept within +-200 dB so that it is always a number."""
    if noise == 0:
        return 200.0
    if not (signal > 0 and np.isfinite(noise)):
        return -200.0
    return float(np.clip(10 * np.log10(signal / noise), -200, 200))


def noise_of(sqnr_db: float) -> float:
    """Noise power over signal power."""
    return float(10 ** (-sqnr_db / 10))


def exact_factors(factors: Array) -> Array:
    """Rounded up to 255ths, which a range from 0 to 1 holds exactly in both 8 and 16 bits."""
    return np.asarray(np.ceil(255 * factors - 1e-3).clip(1, 255) / 255, np.float32)
