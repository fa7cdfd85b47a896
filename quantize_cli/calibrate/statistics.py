"""What calibration remembers about one tensor: a fixed-size summary that merges exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from quantize_cli.calibrate.sampling import Sketch, sketch_of
from quantize_cli.numerics.masks import may_hold_masks, without_masks
from quantize_cli.numerics.tensors import Array

SIDE_BITS = 12  # Part of the statistics format.
SIDE = 1 << SIDE_BITS
"""Bins on each side of zero. The largest magnitude always falls in the outer half of them."""

FINEST_EXPONENT = -126
"""The reciprocal of any narrower bin would overflow float32."""

_DECAY = 0.9  # Paddle's default for its moving average.
_PEAK_UNIT = -149
"""Every float32 is a whole multiple of 2**-149, so sums in that unit are exact in any order."""


@dataclass(eq=False)
class Statistics:
    """Bin `i` counts the non-zero values x with floor(x / 2**exponent) == i - SIDE.

    Widths are powers of two, so a growing range only ever joins whole bins, and merged counts
    do not depend on the order or grouping of the samples.
    """

    count: int = 0
    """Values seen, apart from the ignored ones."""
    ignored: int = 0
    """NaNs, infinities and masks, which are in no other figure."""
    minimum: float = 0.0
    maximum: float = 0.0
    zeros: int = 0
    exponent: int = FINEST_EXPONENT
    bins: Array = field(default_factory=lambda: np.zeros(2 * SIDE, np.int64))
    samples: int = 0
    peak_sum: int = 0
    decayed_peak_sum: float = 0.0

    @classmethod
    def of(cls, values: Array) -> Statistics:
        """The summary of one sample's tensor."""
        if values.dtype != np.float32:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        flat = values.ravel()
        size = flat.size
        if size == 0:
            return cls()
        sample = sketch_of(flat)
        if may_hold_masks(sample.minimum, sample.maximum):
            flat = without_masks(flat)
            if flat.size == 0:
                return cls(ignored=size)
            sample = sketch_of(flat)
        peak = max(-sample.minimum, sample.maximum)
        exponent = exponent_for(peak)
        bins, zeros = _histogram(sample, exponent)
        return cls(
            count=flat.size,
            ignored=size - flat.size,
            # Adding zero turns -0.0 into 0.0, between which min() would choose by order.
            minimum=sample.minimum + 0.0,
            maximum=sample.maximum + 0.0,
            zeros=zeros,
            exponent=exponent,
            bins=bins,
            samples=1,
            peak_sum=int(math.ldexp(peak, -_PEAK_UNIT)),
            decayed_peak_sum=peak,
        )

    def merge(self, later: Statistics) -> None:
        """Add `later` to this summary. Only the moving average depends on which came first."""
        self.ignored += later.ignored
        if later.count == 0:
            return
        self.minimum = min(self.minimum, later.minimum) if self.count else later.minimum
        self.maximum = max(self.maximum, later.maximum) if self.count else later.maximum
        exponent = max(self.exponent, later.exponent)
        self.bins = _widened(self.bins, exponent - self.exponent)
        self.bins += _widened(later.bins, exponent - later.exponent)
        self.exponent = exponent
        self.count += later.count
        self.zeros += later.zeros
        self.samples += later.samples
        self.peak_sum += later.peak_sum
        self.decayed_peak_sum *= _DECAY**later.samples
        self.decayed_peak_sum += later.decayed_peak_sum

    def clamped(self, low: float, high: float) -> Statistics:
        """For a range: as if the values had been clamped to these bounds, which hold zero."""
        ends = max(self.minimum, low), min(self.maximum, high)
        inner = replace(self, minimum=ends[0], maximum=ends[1], bins=np.zeros_like(self.bins))
        kept = inner.span
        np.add.at(inner.bins, np.arange(2 * SIDE).clip(kept.start, kept.stop - 1), self.bins)
        return inner

    @property
    def peak(self) -> float:
        return max(abs(self.minimum), abs(self.maximum))

    @property
    def span(self) -> slice:
        """The bins from the minimum's to the maximum's. All others are empty."""
        first, last = (math.ldexp(x, -self.exponent) for x in (self.minimum, self.maximum))
        return slice(SIDE + math.floor(first), SIDE + math.floor(last) + 1)

    @property
    def average_peak(self) -> float:
        """The mean over samples of each sample's largest magnitude."""
        return math.ldexp(self.peak_sum / self.samples, _PEAK_UNIT)

    @property
    def moving_average_peak(self) -> float:
        return self.decayed_peak_sum * (1 - _DECAY) / (1 - _DECAY**self.samples)


def exponent_for(peak: float) -> int:
    """That of the narrowest bins that hold a magnitude."""
    return max(math.frexp(peak)[1] - SIDE_BITS, FINEST_EXPONENT) if peak else FINEST_EXPONENT


def _histogram(sample: Sketch, exponent: int) -> tuple[Array, int]:
    bins = np.bincount(_bin_indices(sample.bulk, exponent), minlength=2 * SIDE)
    zeros = int(np.count_nonzero(sample.bulk == 0))
    bins[SIDE] -= zeros
    if sample.weight > 1:
        bins *= sample.weight
        np.add.at(bins, _bin_indices(sample.peaks, exponent), 1)
    return bins, zeros * sample.weight


def _bin_indices(values: Array, exponent: int) -> Array:
    scaled = values * np.float32(math.ldexp(1.0, -exponent))
    np.floor(scaled, out=scaled)
    scaled += SIDE
    return scaled.astype(np.int32)


def _widened(bins: Array, doublings: int) -> Array:
    """The same counts in bins 2**doublings times as wide."""
    if doublings == 0:
        return bins
    for _ in range(min(doublings, SIDE_BITS)):
        bins = bins[::2] + bins[1::2]
    widened = np.zeros(2 * SIDE, np.int64)
    widened[SIDE - bins.size // 2 : SIDE + bins.size // 2] = bins
    return widened
