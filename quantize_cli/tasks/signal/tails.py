"""The quiet samples and the small channels of an output, whose errors a pooled figure hides."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.tensors import Array

_QUIET_SAMPLE = 1 / 4
"""Of the mean power. A louder sample's SQNR is within 6 dB of the pooled one, noise being equal."""
_FAINT_SAMPLE = 1 / 100
"""The same for an answer of a few values, which is often small by chance, and for its input."""
_SILENT = 1e-12  # Under float32's own rounding of the loud values, so no signal at all.
_ENOUGH_VALUES = 16  # With fewer, a sample's own power is too much a matter of chance.
_AMPLE_VALUES = 128  # With so many, a single channel's own figure can be trusted.
_SPIKY = 8.0
"""Peak over RMS. Such a channel is a rare class or a nearly dead unit, judged by its peaks."""
_SAMPLE_TAIL = 1 / 20
"""The share that must be this bad. Less catches rarer faults, and raises more false alarms."""


class ChannelRule(NamedTuple):
    """A channel is small under these shares of the mean, and `share` of all must be."""

    power: float
    variation: float
    share: float


VALUE_RULES = ChannelRule(1 / 36, 1 / 36, 1 / 64), ChannelRule(1 / 8, 1 / 2, 1 / 8)
"""A few channels that are six times smaller than the rest, or many that are three times."""
FEATURE_RULES = (ChannelRule(1 / 36, 1 / 36, 1 / 8),)
"""Features are read through products, in which a few small channels do not count."""


class Tail(NamedTuple):
    label: str
    axis: int | None
    """That of the channels, or None for samples."""
    members: Array
    """The indices of the quiet ones."""
    rank: int
    """How many of them must be bad. The figure is that of the best among the worst so many."""
    only_disproves: bool = False
    """Whether its figure counts only where it shows a failure."""

    def sqnr_db(self, signal: Array, noise: Array) -> tuple[float, float] | None:
        """Given each one's powers, of all the channels or of the first so many samples.

        Also the figure that other samples might give, whose rank is a matter of chance.
        """
        seen = self.members[self.members < len(signal)]
        seen = seen[signal[seen] > 0]
        ratios = np.sort(noise[seen] / signal[seen])
        if not len(ratios):
            return None
        unlucky = self.rank - math.ceil(2 * math.sqrt(self.rank)) * (self.axis is None)
        usual, low = (ratios[-min(max(rank, 1), len(ratios))] for rank in (self.rank, unlucky))
        return decibels(1, float(usual)), decibels(1, float(low))


def row_powers(values: Array, rows: int) -> Array:
    """The mean square of each of a sample's `rows`, which is its batch size or else 1."""
    flat = values.reshape(rows, -1) if values.size else np.zeros((rows, 1))
    return np.asarray(np.einsum("rk,rk->r", flat, flat, dtype=np.float64) / flat.shape[1])


def quiet_samples(power: Array, input_power: Array, values_each: float) -> Tail | None:
    quiet = power < _QUIET_SAMPLE * power.mean()
    if values_each < _ENOUGH_VALUES:
        faint = power < _FAINT_SAMPLE * power.mean()
        quiet = faint & (input_power < _FAINT_SAMPLE * input_power.mean())
    members = np.flatnonzero(quiet & (power > _SILENT * power.mean()))
    rank = math.ceil(_SAMPLE_TAIL * len(power))
    return Tail("the quietest samples", None, members, rank) if len(members) >= rank else None


def own_variation(rows: Array) -> Array:
    """Each column's, apart from the one pattern that they share, which a column may just lack."""
    centred = rows - rows.mean(axis=0, dtype=np.float64)
    shared = np.linalg.eigh(centred @ centred.T).eigenvectors[:, -1]
    return np.asarray(np.square(centred - np.outer(shared, shared @ centred)).sum(axis=0))


def small_channels(
    axis: int, power: Array, variation: Array, peaks: Array, count: int, rule: ChannelRule
) -> Tail | None:
    """`power` is each channel's sum of squares, over `count` values."""
    if count < 2:
        return None
    # Among few values, some channels are small by chance: about one in 30,000 is, at this limit.
    chance = 10 ** (-9 / (count - 1))
    small = power < min(rule.power, chance) * power.mean()
    # One that varies as much as the others is the same quantity, and only happens to lie near zero.
    small &= variation < min(rule.variation, chance) * variation.mean()
    small &= power > _SILENT * power.mean()
    members = np.flatnonzero(small & _is_steady(power, peaks, count))
    rank = math.ceil(rule.share * len(power))
    if len(members) < rank:
        return None
    return Tail(f"small {channels_label(members)}", axis, members, rank)


def weak_channels(axis: int, power: Array, peaks: Array, count: int) -> Tail | None:
    """Among few channels each is an answer of its own, so the worst one counts by itself."""
    weak = (power < _QUIET_SAMPLE * power.mean()) & (power > _SILENT * power.mean())
    members = np.flatnonzero(weak & _is_steady(power, peaks, count))
    if count < _AMPLE_VALUES or not len(members):
        return None
    return Tail(f"small {channels_label(members)}", axis, members, 1, only_disproves=True)


def _is_steady(power: Array, peaks: Array, count: int) -> Array:
    return np.asarray(np.square(peaks, dtype=np.float64) * count < _SPIKY**2 * power)


def channels_label(indices: Array) -> str:
    runs = [
        [i for _, i in run]
        for _, run in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0])
    ]
    if len(runs) > 3:
        return f"channels ({len(indices)} of them)"
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return f"channel{'s' * (len(indices) > 1)} {', '.join(spans)}"
