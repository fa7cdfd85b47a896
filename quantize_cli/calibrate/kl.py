"""The KL search: the clip point at which the quantized histogram looks most like the real one."""

import numpy as np

from quantize_cli.calibrate.distribution import Distribution
from quantize_cli.calibrate.divergence import divergences
from quantize_cli.numerics.affine import Grid
from quantize_cli.numerics.tensors import Array

_SHARES_OF_PEAK = np.geomspace(1, 1 / 16, 160)
"""Widest first, so that a tie clips least."""


def kl_curve(values: Distribution, grid: Grid) -> tuple[Array, Array]:
    """Falling thresholds, from the full range down, and the divergence at each.

    Exact zeros are left out, since every grid holds them exactly. The kept bins are shared
    evenly among the levels that the grid really gives them.
    """
    thresholds = values.statistics.peak * _SHARES_OF_PEAK
    first, stop = values.bin_of(-thresholds), values.bin_of(thresholds) + 1
    groups = _levels_over_kept_bins(values, thresholds, grid)
    # With a level for every bin, the histogram can show no gain from clipping further.
    useful = stop - first > groups
    if not useful[0]:
        return thresholds[:1], np.zeros(1)
    thresholds, first, stop, groups = (x[useful] for x in (thresholds, first, stop, groups))
    return thresholds, divergences(values.counts, even_bounds(first, stop, groups))


def even_bounds(first: Array, stop: Array, groups: Array) -> Array:
    """Groups that differ by at most one bin. Rows with fewer groups hold some empty ones."""
    most = int(groups.max())
    group = np.arange(most + 1) * groups[:, None] // most
    # The first and last groups take the clipped counts, so neither may be empty.
    group[:, 1:] = np.maximum(group[:, 1:], 1)
    return np.asarray(first[:, None] + group * (stop - first)[:, None] // groups[:, None])


def _levels_over_kept_bins(values: Distribution, thresholds: Array, grid: Grid) -> Array:
    low = np.maximum(values.statistics.minimum, -thresholds)
    high = np.minimum(values.statistics.maximum, thresholds)
    span = thresholds if grid.symmetric else np.maximum(high, 0) - np.minimum(low, 0)
    return np.asarray(np.rint(np.maximum(high - low, 0) / span * grid.highest) + 1, np.intp).clip(2)
