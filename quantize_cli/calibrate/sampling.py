"""A few thousand values that stand for a large tensor, with its rare peaks kept exactly.

Binning every value costs more than the inference that made it. A strided sample gives the
shape of the bulk, but would miss the few largest values, which decide where to clip.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.tensors import Array

WHOLE_UP_TO = 16384
"""Up to this size, counting every value is as cheap as sampling."""

_BULK_SIZE = 4096  # More values give a smoother histogram, and a slower pass.
_PEAK_BLOCKS = 32  # More keep a longer tail exact, and cost time.
_MOST_TIED_BLOCKS = 512
"""One peak value may repeat, as on padding tokens, and still be too rare to be sampled."""
_BLOCKS = 4093
"""A prime, so that the values of one loud channel spread over many blocks."""

_PROBE_ROWS, _PROBE_STEP = 4, 257  # A glance for a zero, which saves a ReLU one pass.
_SIGN_BIT = 1 << 31
_NO_VALUES = np.empty(0, np.float32)


class Sketch(NamedTuple):
    minimum: float
    maximum: float
    bulk: Array
    weight: int
    """How many values each one in `bulk` stands for."""
    peaks: Array
    """Non-zero values beyond the bulk, on either side, each standing for itself."""


def sketch_of(flat: Array) -> Sketch:
    """Depends on the values alone. If an extreme is not finite, nothing else is meaningful."""
    if flat.size <= WHOLE_UP_TO:
        return Sketch(float(flat.min()), float(flat.max()), flat, 1, _NO_VALUES)
    # A block is a column: reducing down columns runs at memory speed, and parts neighbours.
    whole = flat.size - flat.size % _BLOCKS
    blocks, rest = flat[:whole].reshape(-1, _BLOCKS), flat[whole:]
    lows, highs = _block_extremes(blocks, rest)
    maximum, ceiling = _top(highs)
    is_loud = highs > ceiling
    minimum = floor = 0.0
    if lows is not None:
        minimum, floor = (-end for end in _top(-lows))
        is_loud |= lows < floor

    loud = is_loud.nonzero()[0]
    near = np.concatenate([blocks.take(loud, axis=1).ravel(), rest[loud[loud < rest.size]]])
    peaks = near[(near < floor) | (near > ceiling)]

    stride = _stride(flat.size)
    # The start varies with the content, so that samples do not all show the same positions.
    bulk = flat[zlib.crc32(highs[:64].data) % stride :: stride].copy()
    return Sketch(minimum, maximum, bulk[(bulk >= floor) & (bulk <= ceiling)], stride, peaks)


def _block_extremes(blocks: Array, rest: Array) -> tuple[Array | None, Array]:
    """Each block's minimum and maximum. No minima where the least value is known to be zero."""
    if blocks[:_PROBE_ROWS, ::_PROBE_STEP].min() == 0:
        # As unsigned integers, positive floats keep their order and negative ones outrank them
        # all. So one pass over a ReLU's output finds the maxima and proves the minimum.
        bits = _reduced(np.maximum, blocks.view(np.uint32), rest.view(np.uint32))
        if bits.max() < _SIGN_BIT:
            return None, bits.view(np.float32)
    return _reduced(np.minimum, blocks, rest), _reduced(np.maximum, blocks, rest)


def _reduced(extreme: np.ufunc, blocks: Array, rest: Array) -> Array:
    found: Array = extreme.reduce(blocks, axis=0)
    extreme(found[: rest.size], rest, out=found[: rest.size])
    return found


def _top(highs: Array) -> tuple[float, float]:
    """The maximum, and the value that only the loudest blocks exceed, which is at least zero."""
    top = np.partition(highs, -_PEAK_BLOCKS - 1)[-_PEAK_BLOCKS - 1 :]
    maximum, ceiling = top.max(), top[0]
    if ceiling == maximum and np.count_nonzero(highs == maximum) <= _MOST_TIED_BLOCKS:
        ceiling = np.nextafter(ceiling, np.float32(0))
    return float(maximum), max(float(ceiling), 0.0)


def _stride(size: int) -> int:
    """Shares no factor with any dimension, so it visits every channel, row and column evenly."""
    stride = max(size // _BULK_SIZE, 2)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride
