"""From a tensor's statistics to its range: the operations that the methods are made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from quantize_cli.calibrate.distribution import Distribution
from quantize_cli.calibrate.kl import kl_curve
from quantize_cli.calibrate.kl_ports import mxnet_curve, paddle_curve
from quantize_cli.calibrate.methods import METHODS
from quantize_cli.calibrate.statistics import Statistics
from quantize_cli.numerics.affine import Grid, decibels
from quantize_cli.numerics.tensors import Array
from quantize_cli.result import TensorReport

_CLEARLY_WORSE = 1.5
"""KL's range is refused when its squared error is over this many times the full range's."""
_CLIPPING_SURCHARGE = 1.0
"""`auto` counts clipping error this many times more, since unseen data has longer tails."""
_REPORT_BINS = 80  # Finer charts make a heavier page.
_CURVE_POINTS = 32  # Likewise.


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    method: str
    """What really set it, which may not be the method that was asked for."""
    sqnr_db: float
    kl_curve: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class Bounds:
    low: float
    high: float
    set_by: str | None = None
    curve: tuple[tuple[float, float], ...] = ()


def choose_range(
    statistics: Statistics, method: str, grid: Grid, percentile: float = 99.999
) -> Range:
    values = Distribution(statistics)
    thresholds = Thresholds(statistics, values, grid, percentile)
    if values.nonzero == 0:
        found = replace(thresholds.whole(), set_by="minmax" if method == "auto" else None)
    else:
        found = METHODS[method].choose(thresholds)
    sqnr_db = _sqnr(values, found.low, found.high, grid)
    return Range(found.low, found.high, found.set_by or method, sqnr_db, found.curve)


def range_sqnr(statistics: Statistics, low: float, high: float, grid: Grid) -> float:
    """The tensor's SQNR in dB when quantized to this range, estimated from its histogram."""
    return _sqnr(Distribution(statistics), low, high, grid)


def describe(name: str, statistics: Statistics, range: Range) -> TensorReport:
    edges = np.linspace(statistics.minimum, statistics.maximum, _REPORT_BINS + 1)
    return TensorReport(
        name=name,
        method=range.method,
        minimum=statistics.minimum,
        maximum=statistics.maximum,
        low=range.low,
        high=range.high,
        sqnr_db=range.sqnr_db,
        histogram=tuple(Distribution(statistics).counts_between(edges).tolist()),
        kl_curve=range.kl_curve,
    )


def _sqnr(values: Distribution, low: float, high: float, grid: Grid) -> float:
    noise = values.squared_error(np.array([low]), np.array([high]), grid)
    return decibels(values.energy, float(noise[0]))


@dataclass(frozen=True)
class Thresholds:
    """The ways to bound one tensor."""

    statistics: Statistics
    values: Distribution
    grid: Grid
    percentile: float

    def clipped_at(self, threshold: float) -> Bounds:
        low, high = self._ends(np.array(threshold))
        return Bounds(float(low), float(high))

    def whole(self) -> Bounds:
        return self.clipped_at(self.statistics.peak)

    def absmax(self) -> Bounds:
        peak = self.statistics.peak
        return Bounds(-peak if self.statistics.minimum < 0 else 0.0, peak)

    def at_percentile(self) -> Bounds:
        values = self.values
        thresholds = np.unique(np.abs(values.edges))
        thresholds = thresholds[thresholds > 0]
        within = values.moments_below(thresholds)[0] - values.moments_below(-thresholds)[0]
        beyond = values.nonzero - within[:-1]
        too_low = np.count_nonzero(beyond > values.total * (1 - self.percentile / 100))
        return self.clipped_at(thresholds[too_low])

    def least(self, error: Callable[[Array, Array, Grid], Array]) -> Bounds:
        """A coarse search of one threshold, then a fine one of each end by itself."""
        full = self.whole()

        def best(lows: Array, highs: Array) -> tuple[Array, Array]:
            lows, highs = np.broadcast_arrays(lows.clip(full.low), highs.clip(None, full.high))
            index = np.argmin(error(lows, highs, self.grid))
            return lows[index], highs[index]

        coarse, fine = np.geomspace(1, 1 / 32, 25), np.geomspace(1.25, 0.8, 17)
        low, high = best(*self._ends(self.statistics.peak * coarse))
        if self.grid.symmetric or low == 0 or high == 0:
            low, high = best(*self._ends(max(-low, high) * fine))
        else:
            low, high = best(low, high * fine)
            low, high = best(low * fine, high)
        return Bounds(float(low), float(high))

    def best_halving(self) -> Bounds:
        full, shares = self.absmax(), np.array([1, 1 / 2, 1 / 4, 1 / 8])
        errors = self.values.squared_error(full.low * shares, full.high * shares, self.grid)
        share = float(shares[np.argmin(errors)])
        return Bounds(full.low * share, full.high * share)

    def kl(self) -> Bounds:
        """KL does not see how far a clipped value moves, so squared error has a veto."""
        found = self._least_divergent(*kl_curve(self.values, self.grid))
        full = replace(self.whole(), set_by="absmax", curve=found.curve)
        clipped, whole = self.values.squared_error(*_stacked([found, full]), self.grid)
        return full if clipped > _CLEARLY_WORSE * whole else found

    def kl_as_paddle(self) -> Bounds:
        return self._least_divergent(*paddle_curve(self.values, self.grid))

    def kl_as_mxnet(self) -> Bounds:
        return self._least_divergent(*mxnet_curve(self.values, self.grid))

    def best_of(self, *methods: str) -> Bounds:
        rivals = [METHODS[method].choose(self) for method in methods]
        lows, highs = _stacked(rivals)
        errors = self.values.squared_error(lows, highs, self.grid)
        best = int(
            np.argmin(errors + _CLIPPING_SURCHARGE * self.values.clipping_error(lows, highs))
        )
        return replace(rivals[best], set_by=methods[best])

    def _ends(self, thresholds: Array) -> tuple[Array, Array]:
        """Ranges that clip at each magnitude, hold zero, and spend no level beyond the extremes."""
        lows = np.clip(self.statistics.minimum, -thresholds, 0)
        return lows, np.clip(self.statistics.maximum, 0, thresholds)

    def _least_divergent(self, thresholds: Array, divergences: Array) -> Bounds:
        best = int(np.argmin(divergences))
        finite = np.flatnonzero(np.isfinite(divergences))
        spread = np.linspace(0, finite.size - 1, min(_CURVE_POINTS - 1, finite.size)).astype(int)
        shown = np.union1d(finite[spread], finite[finite == best])
        curve = zip(thresholds[shown].tolist(), divergences[shown].clip(0).tolist(), strict=True)
        return replace(self.clipped_at(thresholds[best]), curve=tuple(sorted(curve)))


def _stacked(rivals: list[Bounds]) -> tuple[Array, Array]:
    return np.array([x.low for x in rivals]), np.array([x.high for x in rivals])
