"""The ways in which an output is judged. One SQNR over all values would hide its small parts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from quantize_cli.numerics.tensors import Array
from quantize_cli.tasks.signal.tails import (
    FEATURE_RULES,
    VALUE_RULES,
    Tail,
    channels_label,
    own_variation,
    quiet_samples,
    row_powers,
    small_channels,
    weak_channels,
)

CONFIDENT = 0.5  # The usual threshold for showing a detection.
_SHORT_AXIS = 32  # Any axis this short may hold channels. A longer one in the middle is space.
_TABLE_ROWS = 64  # Enough to find what the channels have in common. More cost time.
_LONGEST_AXIS = 8192  # Surveyed for small channels, as a flattened map has. More costs time.
_MOST_CHANNELS = 1024  # A longer axis holds positions or words, and is slow to survey.
_GAP = 6.0
"""Channels whose sizes differ by this factor, with none between, are different quantities."""
_HIDING_OFFSET = 10.0
"""A classifier's logits are centred if their mean is this many times their spread, or more."""
_DWARFING, _FLOAT_NOISE = 100.0, 1e-6
"""A predicted number's mean over its spread. Then 20 dB is an error of ten times that spread."""
_MOST_COORDINATES = 64  # Beside a detector's scores: a box, and keypoints or a mask's weights.
_MOST_TARGETS = 8  # More columns are classes or features.
FEATURES = re.compile("embed|hidden|feature|pool|state|present|past|cache", re.IGNORECASE)


@dataclass(frozen=True)
class Channels:
    label: str
    axis: int
    indices: Array

    def of(self, values: Array) -> Array:
        return np.take(values, self.indices, axis=self.axis)


@dataclass(frozen=True)
class Views:
    classes: bool = False
    """Whether the last axis holds class scores."""
    centred: bool = False
    small: tuple[Channels, ...] = ()
    """Channels that are far smaller than the rest, such as scores beside boxes."""
    scores: Channels | None = None
    """Channels of a detector's scores: from 0 to 1, and mostly low."""
    tails: tuple[Tail, ...] = ()
    offsets: Array | None = None
    """The mean of each column, where one is a large constant that would flatter the SQNR."""
    quantity: bool = False
    """Whether a value can be near another, as a label cannot."""
    no_evidence: str | None = None


@dataclass
class _Axis:
    """Totals for each channel along one axis."""

    power: Array
    total: Array
    low: Array
    high: Array
    confident: Array
    count: int

    @classmethod
    def of(cls, values: Array, axis: int) -> _Axis:
        x = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
        power = np.square(x, dtype=np.float64).sum(axis=0)
        total, confident = x.sum(axis=0, dtype=np.float64), (x > CONFIDENT).sum(axis=0)
        return cls(power, total, x.min(axis=0), x.max(axis=0), confident, len(x))

    def add(self, other: _Axis) -> _Axis:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        confident, count = self.confident + other.confident, self.count + other.count
        return _Axis(
            self.power + other.power, self.total + other.total, low, high, confident, count
        )


@dataclass
class Survey:
    """What the float model's values of one output are like."""

    name: str
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    low: float = np.inf
    high: float = -np.inf
    offset: float = 0.0
    spread: float = 0.0
    _axes: dict[int, _Axis] = field(default_factory=dict)
    _rows: list[tuple[Array, Array]] = field(default_factory=list)
    """The power of each row of each sample: of this output, and of the inputs."""
    _values: int = 0
    _table: list[Array] = field(default_factory=list)
    """The first rows of an output that has one row for each sample."""

    def add(self, values: Array, input_power: Array) -> None:
        """`values` are finite, and have a row for each entry of `input_power`."""
        self._rows.append((row_powers(values, len(input_power)), input_power))
        self._values += values.size
        if values.size == 0:
            return
        self.shapes.add(values.shape)
        self.low, self.high = (
            min(self.low, float(values.min())),
            max(self.high, float(values.max())),
        )
        if values.ndim == 2:
            if values.shape[1] <= _LONGEST_AXIS:
                self._table += list(values[: _TABLE_ROWS - len(self._table)])
            self.offset += float(np.square(values.mean(axis=1, dtype=np.float64)).sum())
            self.spread += float(values.var(axis=1, dtype=np.float64).sum())
        for axis in self._steady_axes():
            if values.shape[axis] <= _LONGEST_AXIS:
                totals = _Axis.of(values, axis)
                self._axes[axis] = self._axes[axis].add(totals) if axis in self._axes else totals

    def _steady_axes(self) -> list[int]:
        """The axes that may hold channels, the likeliest first: their size never changes."""
        ranks = {len(shape) for shape in self.shapes}
        rank = ranks.pop() if len(ranks) == 1 else 0
        likely = {0: [], 1: [-1], 2: [-1], 3: [-1, 1]}.get(rank, [1, -1])
        short = [a for a in range(rank - 1) if 1 < min(self.shapes)[a] <= _SHORT_AXIS]
        axes = dict.fromkeys([*likely, *(a for a in short if a or not self._is_batched())])
        return [axis for axis in axes if len({shape[axis] for shape in self.shapes}) == 1]

    def _is_batched(self) -> bool:
        return any(len(power) > 1 for power, _ in self._rows)

    def views(self, may_hold_classes: bool, may_hold_scores: bool) -> Views:
        every = {axis: self._axes[axis] for axis in self._steady_axes() if axis in self._axes}
        tails = tuple(filter(None, self._tails(every)))
        shape = min(self.shapes, default=())
        if len(shape) < 2 or not self._steady_axes():
            return Views(tails=tails)
        usual = (-1,) if len(shape) == 2 else (-1, 1)
        axes = {a: x for a, x in every.items() if a in usual and shape[a] <= _MOST_CHANNELS}
        small = tuple(c for axis, totals in axes.items() for c in _small_channels(axis, totals))
        classes = may_hold_classes and self._holds_classes(shape)
        classes = classes and not any(channels.axis == -1 for channels in small)
        scores = None
        if may_hold_scores and len(shape) > 2 and axes and not classes:
            axis = min(axes, key=lambda axis: shape[axis])
            scores = _score_channels(axis, axes[axis])
        hidden = len(shape) == 3 or self.offset > _HIDING_OFFSET**2 * self.spread
        offsets = self._offsets(shape, every)
        classes = classes and offsets is None
        return Views(classes, classes and hidden and self.low < 0, small, scores, tails, offsets)

    def _offsets(self, shape: tuple[int, ...], axes: Mapping[int, _Axis]) -> Array | None:
        is_table = len(shape) == 2 and shape[-1] <= _MOST_TARGETS and len(self._table) >= 4
        if not is_table or -1 not in axes or (self.low >= 0 and self.high <= 1.001):
            return None
        table = np.array(self._table, np.float64)
        means, spreads = table.mean(axis=0), table.std(axis=0)
        dwarfed = (np.abs(means) > _DWARFING * spreads) & (spreads > _FLOAT_NOISE * np.abs(means))
        return means if dwarfed.any() else None

    def _tails(self, axes: Mapping[int, _Axis]) -> Iterator[Tail | None]:
        # A probability has a scale of its own: a small one is a confident "no", and not quiet.
        if not self._values or (self.low >= 0 and CONFIDENT < self.high <= 1.001):
            return
        power, input_power = map(np.concatenate, zip(*self._rows, strict=True))
        yield quiet_samples(power, input_power, self._values / len(power))
        for axis, x in axes.items():
            peaks, variation = np.maximum(x.high, -x.low), x.power - np.square(x.total) / x.count
            if axis == -1 and len(self._table) > 3:
                variation = own_variation(np.array(self._table))
            for rule in FEATURE_RULES if FEATURES.search(self.name) else VALUE_RULES:
                yield small_channels(axis, x.power, variation, peaks, x.count, rule)
            if axis == -1 and len(x.power) <= _SHORT_AXIS and not FEATURES.search(self.name):
                yield weak_channels(axis, x.power, peaks, x.count)

    def _holds_classes(self, shape: tuple[int, ...]) -> bool:
        if shape[-1] < 2 or -1 not in self._steady_axes() or FEATURES.search(self.name):
            return False
        vocabulary = shape[-1] > 4 * _MOST_CHANNELS and self.low < 0 and shape[1] != 1
        return len(shape) == 2 or (len(shape) == 3 and (vocabulary or "logit" in self.name.lower()))


def _small_channels(axis: int, totals: _Axis) -> Iterable[Channels]:
    peaks = np.maximum(totals.high, -totals.low)
    if totals.low.min() >= 0 and peaks.max() <= 1.001:
        return  # All are scores, and a rare class is not another quantity.
    order = np.argsort(totals.power, kind="stable")
    power = totals.power[order]
    for cut in np.flatnonzero(power[1:] > _GAP**2 * power[:-1]) + 1:
        small = np.sort(order[:cut])
        alive = peaks[small].max() >= min(0.05, 1e-3 * peaks.max())
        scores = totals.low[small].min() >= 0 and peaks[small].max() <= 1 < peaks.max() / 20
        if alive and (scores or 8 * cut >= len(order)) and cut * totals.count >= 16:
            yield Channels(channels_label(small), axis, small)


def _score_channels(axis: int, totals: _Axis) -> Channels | None:
    bounded = (totals.low >= 0) & (totals.high <= 1.001)
    if np.count_nonzero(~bounded) > _MOST_COORDINATES and bounded.mean() < 1 / 2:
        return None  # An embedding, a few of whose channels lie from 0 to 1 by chance.
    sparse = bounded & (totals.confident < totals.count / 4)
    found = np.flatnonzero(sparse & (totals.confident > 0))
    enough = totals.confident[found].sum() >= 8
    return Channels(f"scores over {CONFIDENT}", axis, found) if enough else None
