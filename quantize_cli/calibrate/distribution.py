"""What a range would do to a tensor, worked out from its histogram for many ranges at once."""

import math

import numpy as np

from quantize_cli.calibrate.statistics import SIDE, Statistics
from quantize_cli.numerics.affine import Grid
from quantize_cli.numerics.tensors import Array

_MOST_BITS_RESOLVED = 8
"""The levels of a finer grid are too close for the histogram to tell how values sit between."""


class Distribution:
    """The non-zero values of a tensor, taken as evenly spread inside each bin."""

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics
        self.width = math.ldexp(1.0, statistics.exponent)
        self._first = statistics.span.start - SIDE
        self.counts = statistics.bins[statistics.span].astype(np.float64)
        edges = (self._first + np.arange(self.counts.size + 1)) * self.width
        self.edges = np.clip(edges, statistics.minimum, statistics.maximum)
        per_bin = _moments(self.counts, self.edges[:-1], self.edges[1:])
        self._running = np.pad(np.cumsum(per_bin, axis=1), ((0, 0), (1, 0)))
        self.nonzero, self.sum, self.energy = (float(total) for total in self._running[:, -1])
        self.total = self.nonzero + statistics.zeros

    def bin_of(self, values: Array) -> Array:
        index = np.clip(np.floor(values / self.width) - self._first, 0, self.counts.size - 1)
        return np.asarray(index, np.intp)

    def moments_below(self, limits: Array) -> Array:
        """The count, sum and sum of squares of the values under each limit, on a new first axis."""
        index = self.bin_of(limits)
        left, right = self.edges[index], self.edges[index + 1]
        reach = np.clip(limits, left, right)
        share = np.divide(reach - left, right - left, out=1.0 * (limits > left), where=right > left)
        partial = _moments(self.counts[index] * share, left, reach)
        return np.asarray(self._running.take(index, axis=1) + partial)

    def counts_between(self, edges: Array) -> Array:
        """Whole counts in other bins. The end bins take what lies beyond them."""
        below = np.rint(self.moments_below(edges[1:-1])[0])
        return np.asarray(np.diff(below, prepend=0, append=self.nonzero), np.int64)

    def squared_error(self, lows: Array, highs: Array, grid: Grid) -> Array:
        """For each range, the summed squared error of rounding and clipping."""
        scale, bottom = _fit(lows, highs, grid)
        if grid.bits <= _MOST_BITS_RESOLVED:
            return np.asarray(_error_about(*self._by_level(scale, bottom, grid)).sum(axis=1))
        top = bottom + scale * (grid.highest - grid.lowest)
        inside = self.moments_below(top)[0] - self.moments_below(bottom)[0]
        return np.asarray(inside * scale**2 / 12 + self.clipping_error(bottom, top))

    def clipping_error(self, lows: Array, highs: Array) -> Array:
        above = self._running[:, -1:] - self.moments_below(highs)
        return np.asarray(_error_about(lows, self.moments_below(lows)) + _error_about(highs, above))

    def moment_error(self, lows: Array, highs: Array, grid: Grid) -> Array:
        """For each range, how far quantization moves the mean plus the standard deviation."""
        if grid.bits <= _MOST_BITS_RESOLVED:
            levels, (count, _, _) = self._by_level(*_fit(lows, highs, grid), grid)
            total, energy = (count * levels).sum(axis=1), (count * levels**2).sum(axis=1)
        else:
            below, within = self.moments_below(lows), self.moments_below(highs)
            above = self.nonzero - within[0]
            total = within[1] - below[1] + below[0] * lows + above * highs
            energy = within[2] - below[2] + below[0] * lows**2 + above * highs**2
        mean = np.append(total, self.sum) / self.total
        deviation = np.sqrt(np.maximum(np.append(energy, self.energy) / self.total - mean**2, 0))
        return np.asarray(np.abs(mean[:-1] - mean[-1]) + np.abs(deviation[:-1] - deviation[-1]))

    def _by_level(self, scale: Array, bottom: Array, grid: Grid) -> tuple[Array, Array]:
        """Each range's levels, and the moments of the values that go to each level."""
        levels = bottom[:, None] + scale[:, None] * np.arange(grid.highest - grid.lowest + 1)
        limits = np.pad(levels + scale[:, None] / 2, ((0, 0), (1, 0)), constant_values=-np.inf)
        limits[:, -1] = np.inf
        return levels, np.diff(self.moments_below(limits))


def _moments(count: Array, left: Array, right: Array) -> Array:
    squares = (left * (left + right) + right * right) / 3
    return np.stack([count, count * (left + right) / 2, count * squares])


def _error_about(level: Array, moments: Array) -> Array:
    count, total, energy = moments
    return np.asarray(np.maximum(energy - level * (2 * total - level * count), 0))


def _fit(lows: Array, highs: Array, grid: Grid) -> tuple[Array, Array]:
    """The step and the lowest level that `Grid.fit` gives each range."""
    scale, zero_point = np.array([grid.fit(*ends) for ends in zip(lows, highs, strict=True)]).T
    return scale, (grid.lowest - zero_point) * scale
