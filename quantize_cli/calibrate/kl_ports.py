"""The KL searches of PaddlePaddle and Apache MXNet, flaws included, for matching their results."""

import numpy as np

from quantize_cli.calibrate.distribution import Distribution
from quantize_cli.calibrate.divergence import divergences
from quantize_cli.numerics.affine import Grid
from quantize_cli.numerics.tensors import Array

_PADDLE_BINS = 2048
_MXNET_BINS = 8001
_MXNET_FILLER = 1e-4
_MOST_BITS = 11
"""Beyond this, either search would have more groups than bins."""
_CANDIDATES_AT_ONCE = 256  # More is faster, and takes more memory.


def paddle_curve(values: Distribution, grid: Grid) -> tuple[Array, Array]:
    peak = values.statistics.peak
    signed = values.counts_between(np.linspace(-peak, peak, 2 * _PADDLE_BINS + 1))
    counts = signed[_PADDLE_BINS:] + signed[:_PADDLE_BINS][::-1]
    counts[0] += values.statistics.zeros
    return paddle_search(counts, peak / _PADDLE_BINS, min(grid.bits, _MOST_BITS))


def mxnet_curve(values: Distribution, grid: Grid) -> tuple[Array, Array]:
    peak = values.statistics.peak
    counts = values.counts_between(np.linspace(-peak, peak, _MXNET_BINS + 1))
    counts[_MXNET_BINS // 2] += values.statistics.zeros
    unsigned = values.statistics.minimum >= 0 and not grid.symmetric
    groups = (1 << (min(grid.bits, _MOST_BITS) + unsigned)) - 1
    return mxnet_search(counts, 2 * peak / _MXNET_BINS, groups)


def paddle_search(counts: Array, width: float, bits: int) -> tuple[Array, Array]:
    """Rising thresholds and their divergences, for a histogram of magnitudes."""
    half = (counts.size - 1) // 2
    kept = np.arange(half, counts.size)
    kept = kept[counts[kept - 1] > 0]
    if kept.size == 0:
        last = np.flatnonzero(counts[: half + 1]).max(initial=0)
        return np.array([(last + 0.5) * width]), np.array([np.inf])
    groups = (1 << (bits - 1)) - 1
    return (kept + 0.5) * width, _search(counts, np.zeros_like(kept), kept, groups, 0.0)


def mxnet_search(counts: Array, width: float, groups: int) -> tuple[Array, Array]:
    """Rising thresholds and their divergences, for a histogram centred on zero."""
    centre = counts.size // 2
    reach = np.arange(groups // 2, centre + 1)
    found = _search(counts, centre - reach, centre + reach + 1, groups, _MXNET_FILLER)
    return (reach + 0.5) * width, found


def _search(counts: Array, first: Array, stop: Array, groups: int, filler: float) -> Array:
    """Both make equal groups from the left, and put the remainder in the last."""
    found = []
    for start in range(0, first.size, _CANDIDATES_AT_ONCE):
        left, right = (x[start : start + _CANDIDATES_AT_ONCE, None] for x in (first, stop))
        bounds = np.hstack([left + (right - left) // groups * np.arange(groups), right])
        found.append(divergences(counts, bounds, filler))
    return np.concatenate(found)
