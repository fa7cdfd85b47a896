"""Scales and nearest rounding for weights laid out as [groups, reduction, output channels]."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantize_cli.numerics.affine import SMALLEST_SCALE, Grid, nearest_float
from quantize_cli.numerics.packing import BYTE_ZERO
from quantize_cli.numerics.tensors import Array

PAIR_LIMIT = 128
"""Without VNNI, x86 adds two uint8 x int8 products in an int16: 255 x 128 is the most that fits."""

COLOURS = 3
LARGEST_STEM = 7 * 7
"""A kernel of more positions cuts patches, and its product is efficient as it is."""

_CHUNK_VALUES = 1 << 21  # 8 MB at a time: larger is no faster, and needs more memory.
_LONGEST_ROW = 1 << 17  # A longer one is a whole expert.


@dataclass(frozen=True)
class WeightFormat:
    bits: int = 8
    per_tensor: bool = False
    pair_safe: bool = False
    block: int = 0
    """If set, each run of this many rows has its own scale and zero point."""
    packed: bool = False
    """Whether blocks are laid out for MatMulNBits."""
    short_scales: bool = False
    """Whether the scales of blocks should be exact in float16."""
    symmetric: bool = False
    """Whether blocks do without a zero point."""
    whole_blocks: bool = False
    """Whether a last, partial block is filled up."""
    floating: bool = False
    byte_zero: int = BYTE_ZERO
    """The code of zero, in packed blocks of 8 bits."""

    @property
    def highest(self) -> int:
        if self.packed and self.bits == 8:
            return 255 - self.byte_zero
        return Grid(self.bits, True, self.floating).highest


@dataclass(frozen=True)
class WeightGrid:
    """`scale` is [groups, blocks, channels]. Codes count steps from zero, from `low` to `high`."""

    scale: Array
    low: Array
    high: Array
    block: int
    pairs: Array | None
    """True at each row that the kernel adds to the row before it."""

    float_bits: int = 0
    """If set, the codes are floats of this width."""

    @property
    def code_type(self) -> str:
        return "float16" if self.float_bits else "int8" if self.high.max() < 128 else "int16"

    def snap(self, steps: Array) -> Array:
        """To the nearest code, in place."""
        if self.float_bits:
            steps[...] = nearest_float(steps, self.float_bits)
            return steps
        return np.asarray(np.rint(steps, out=steps))

    def rows(self, index: Array, columns: slice) -> tuple[Array, Array, Array]:
        """Scale, low and high for these rows; one row of each if all rows are alike."""
        blocks = index // self.block if self.block else slice(None)
        scale, low, high = (x[:, :, columns][:, blocks] for x in (self.scale, self.low, self.high))
        return scale, low, high


def column_chunks(matrix: Array) -> Iterator[slice]:
    """Slices of the output channels, small enough that temporaries stay small."""
    groups, depth, channels = matrix.shape
    step = max(256 if depth < _LONGEST_ROW else 1, _CHUNK_VALUES // (groups * depth))
    return (slice(start, start + step) for start in range(0, channels, step))


def spread_columns(matrix: Array, most: int) -> slice:
    """About `most` output channels, evenly spread: enough to estimate an error."""
    return slice(None, None, max(1, matrix.shape[2] // most))


def summed_pairs(depth: int, positions: int) -> Array:
    """onnxruntime pairs rows straight through; OpenVINO starts again at each kernel position."""
    row = np.arange(depth)
    if 1 < positions <= LARGEST_STEM and depth == COLOURS * positions:
        return row > 0  # A stem's pixels may be joined, at any offset.
    return np.asarray((row % 2 == 1) | (row % (depth // positions) % 2 == 1))


def fit_grid(
    matrix: Array, form: WeightFormat, positions: int = 1, least: Array | float = 0.0
) -> WeightGrid:
    """The finest grid that holds the weights, with no scale under `least`."""
    if form.block:
        return _fit_blocks(matrix, form)
    pairs = summed_pairs(matrix.shape[1], positions) if form.pair_safe else None
    peak = np.concatenate([_peak(matrix[:, :, c], pairs) for c in column_chunks(matrix)], axis=2)
    scale = np.maximum(np.maximum(peak / form.highest, least), SMALLEST_SCALE).astype(np.float32)
    if form.per_tensor:
        scale[:] = scale.max()
    if form.floating and form.bits == 16:  # Its own exponent is scale enough.
        scale[:] = 1
    high = np.full_like(scale, form.highest)
    return WeightGrid(scale, -high, high, 0, pairs, form.bits * form.floating)


def _peak(matrix: Array, pairs: Array | None) -> Array:
    peak = np.abs(matrix).max(axis=1, keepdims=True)
    if pairs is not None and pairs.any():
        second = np.flatnonzero(pairs)
        sums = matrix[:, second] + matrix[:, second - 1]
        peak = np.maximum(peak, np.abs(sums, out=sums).max(axis=1, keepdims=True))
    return np.asarray(peak)


def _fit_blocks(matrix: Array, form: WeightFormat) -> WeightGrid:
    if form.bits == 8:  # With this many levels a zero point gains little, and slows the kernel.
        peaks = np.maximum.reduceat(matrix, starts := range(0, matrix.shape[1], form.block), axis=1)
        peaks = np.maximum(peaks, -np.minimum.reduceat(matrix, starts, axis=1))
        scale = np.maximum(peaks / form.highest, np.float32(SMALLEST_SCALE))
        scale = _in_half_precision(scale) if form.short_scales else scale
        high = np.broadcast_to(np.float32(form.highest), scale.shape)
        return WeightGrid(scale, -high, high, form.block, None)
    top = (1 << form.bits) - 1
    fits = [_fit_block_columns(matrix[:, :, c], form, top) for c in column_chunks(matrix)]
    scale, zero = (np.concatenate(part, axis=2) for part in zip(*fits, strict=True))
    scale = _in_half_precision(scale) if form.short_scales else scale
    return WeightGrid(scale, -zero, top - zero, form.block, None)


def _in_half_precision(scale: Array) -> Array:
    """Values that can be stored in two bytes, unless the whole weight is out of that range."""
    limits = np.finfo(np.float16)
    if not limits.smallest_normal < np.median(scale) <= scale.max() < limits.max:
        return scale
    return np.asarray(np.maximum(scale.astype(np.float16), limits.smallest_subnormal), np.float32)


def _fit_block_columns(matrix: Array, form: WeightFormat, top: int) -> tuple[Array, Array]:
    """With so few levels, clipping a block's extremes a little often lowers its error."""
    (groups, depth, channels), block = matrix.shape, form.block
    blocks = np.pad(matrix, ((0, 0), (0, -depth % block), (0, 0)))
    blocks = blocks.reshape(groups, -1, block, channels)
    low = np.minimum(blocks.min(axis=2, keepdims=True), 0)
    span = np.maximum(blocks.max(axis=2, keepdims=True), 0) - low
    full = np.maximum(span / top, np.float32(SMALLEST_SCALE))
    zero = np.rint(-low / full)
    if form.symmetric:
        zero[:] = form.highest + 1
        full = np.maximum(np.maximum((span + low) / form.highest, -low / zero), SMALLEST_SCALE)
    best, least_error = full, np.full_like(full, np.inf)
    for share in (1.0, 0.96, 0.92, 0.88):
        scale = full * share
        codes = np.clip(np.rint(blocks / scale), -zero, top - zero)
        error = np.square(codes * scale - blocks).sum(axis=2, keepdims=True)
        best, least_error = np.where(error < least_error, scale, best), np.fmin(error, least_error)
    return best[:, :, 0], zero[:, :, 0]


def round_nearest(matrix: Array, grid: WeightGrid) -> Array:
    codes = np.empty(matrix.shape, grid.code_type)
    every_row = np.arange(matrix.shape[1])
    for columns in column_chunks(matrix):
        scale, low, high = grid.rows(every_row, columns)
        steps = matrix[:, :, columns] / scale
        codes[:, :, columns] = np.clip(grid.snap(steps), low, high, out=steps)
    return codes


def dequantize(codes: Array, grid: WeightGrid, columns: slice = slice(None)) -> Array:
    scale, _, _ = grid.rows(np.arange(codes.shape[1]), columns)
    return np.asarray(codes[:, :, columns] * scale)
