"""The task of last resort: the SQNR of each output against the float model's."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.masks import HUGE
from quantize_cli.numerics.padding import drop_padding, real_tokens
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import OutputQuality
from quantize_cli.tasks.signal.evidence import without_evidence
from quantize_cli.tasks.signal.rows import RowGroup, matched, row_groups
from quantize_cli.tasks.signal.tails import row_powers
from quantize_cli.tasks.signal.views import CONFIDENT, Survey, Views
from quantize_cli.tasks.task import TaskSetup
from quantize_cli.verdict.intervals import Estimate, by_group, estimate

_ALL, _LOUDER = "all values", "allowing for louder samples"
_DISPROOF_DB = 20.0  # An output that cannot show a success can still show a failure.
_TELLING_DB = 3.0  # The worst few are always a little under the whole. That is no finding.
_MOST_LABELS = 32  # A narrow integer output with more values is a picture or a sound.
_SCORE_TOLERANCE = 0.05  # A score that moves less rarely crosses a user's threshold.
_SCORE_SIGNAL = 0.2
"""Confident scores count as this signal, so that 20 dB is an error of 0.02 on them."""


class Louder(NamedTuple):
    """A sample that stands for a share of all others, and both models' answers to it."""

    share: float
    feed: Feed
    exact: Feed
    found: Feed


class _Inputs(NamedTuple):
    """What one sample's inputs say about its outputs."""

    real: Array | None
    """True at each token that is not padding."""
    power: Array
    """Of the float inputs, for each row of the batch."""

    def rows(self, values: Array) -> Array:
        """The inputs' power for each row of an output: pooled, if that has no batch axis."""
        has_batch = values.ndim > 1 and len(values) == len(self.power)
        return self.power if has_batch else self.power.mean(keepdims=True)


@dataclass(frozen=True)
class Signal:
    reference: Sequence[Feed]
    samples: Sequence[Feed]
    setup: TaskSetup = field(default_factory=TaskSetup)
    groups: Sequence[Hashable] = ()

    @cached_property
    def _inputs(self) -> list[_Inputs]:
        return [_inputs_of(sample) for sample in self.samples]

    @cached_property
    def _groups(self) -> list[RowGroup]:
        return row_groups(self.reference, self.samples, self.setup.selected)

    @cached_property
    def _views(self) -> dict[str, Views]:
        surveys: dict[str, Survey] = {}
        quantities = set()
        for outputs, inputs in zip(self.reference, self._inputs, strict=True):
            for name, values in outputs.items():
                if values.dtype.kind == "U" and len(outputs) > 1:
                    continue  # A loop's text has no SQNR, and its other outputs do.
                survey = surveys.setdefault(name, Survey(name))
                if _is_quantity(values):
                    quantities.add(name)
                if values.dtype.kind == "f":
                    exact = drop_padding(values, inputs.real)
                    survey.add(_ordinary(exact, exact)[0], inputs.rows(exact))
        empty = without_evidence(self.reference, self.setup.independent)
        return {
            name: replace(
                survey.views(
                    may_hold_classes=not any(name in x.names for x in self._groups if not x.axis),
                    may_hold_scores=not self.setup.streams,
                ),
                quantity=name in quantities,
                no_evidence=empty.get(name),
            )
            for name, survey in surveys.items()
        }

    def qualities(
        self, answers: Iterable[Feed], louder: Sequence[Louder] = (), proves: bool = True
    ) -> tuple[OutputQuality, ...]:
        """With `proves`, the intervals allow for samples unlike any of these."""
        tallies = self._tallies(zip(self.reference, answers, self._inputs, strict=False))
        beyond = self._tallies((x.exact, x.found, _inputs_of(x.feed)) for x in louder)
        shares = np.array([x.share for x in louder])
        return tuple(
            tally.quality(
                name,
                self.groups,
                shares @ beyond[name].powers(_ALL),
                proves and name not in self.setup.independent,
            )
            for name, tally in tallies.items()
        )

    def _tallies(self, answers: Iterable[tuple[Feed, Feed, _Inputs]]) -> dict[str, "_OutputTally"]:
        tallies = {name: _OutputTally(views) for name, views in self._views.items()}
        for wanted, answer, inputs in answers:
            both = matched(wanted, answer, self._groups)
            for name, tally in tallies.items():
                exact, found = (drop_padding(side[name], inputs.real) for side in both)
                tally.add(exact, found, len(inputs.rows(exact)))
        return tallies


class _OutputTally:
    def __init__(self, views: Views) -> None:
        self._views = views
        self._powers: list[dict[str, tuple[float, float]]] = []
        """For each sample and each way of judging it: the signal and the noise."""
        self._agreed, self._decisions = 0, 0
        self._kind: str | None = None
        self._samples: list[Array] = []
        self._channels: dict[int, Array] = {}

    def add(self, exact: Array, found: Array, rows: int) -> None:
        self._powers.append({})
        with np.errstate(all="ignore"):
            self._add_tails(exact, found, rows)
        exact, found = _same_shape(exact, found)
        if exact.size == 0:
            return
        if exact.dtype.kind != "f" and not self._views.quantity:
            same = np.asarray(exact == found)
            self._count("exact", same)
            self._powers[-1][_ALL] = same.size, same.size - int(np.count_nonzero(same))
            return
        exact, found = _ordinary(exact, found)
        with np.errstate(all="ignore"):
            self._add_views(exact, found - exact)
        if self._views.classes:
            self._count("top-1", exact.argmax(axis=-1) == found.argmax(axis=-1))

    def _add_tails(self, exact: Array, found: Array, rows: int) -> None:
        if not self._views.tails:
            return
        # An answer of another shape is counted over all values, and has no rows to compare.
        exact, found = _ordinary(exact, found if found.shape == exact.shape else exact)
        both = exact, np.nan_to_num(found - exact, nan=np.inf, posinf=np.inf, neginf=np.inf)
        self._samples.append(np.stack([row_powers(x, rows) for x in both]))
        for axis in {tail.axis for tail in self._views.tails if exact.size}:
            if axis is not None:
                powers = np.stack(
                    [row_powers(np.moveaxis(x, axis, 0), x.shape[axis]) for x in both]
                )
                self._channels[axis] = self._channels.get(axis, 0) + powers * exact.size

    def _add_views(self, exact: Array, error: Array) -> None:
        views, powers = self._views, self._powers[-1]
        powers[_ALL] = _power(exact), _power(error)
        if views.centred:
            signal, noise = (_power(x - x.mean(axis=-1, keepdims=True)) for x in (exact, error))
            powers["centred logits"] = signal, noise
        if views.offsets is not None:
            powers["values about their mean"] = _power(exact - views.offsets), _power(error)
        for part in views.small:
            powers[part.label] = _power(part.of(exact)), _power(part.of(error))
        if views.scores is not None:
            slips = views.scores.of(error)[views.scores.of(exact) > CONFIDENT]
            powers[views.scores.label] = _SCORE_SIGNAL**2 * slips.size, _power(slips)
            self._count(views.scores.label, np.abs(slips) <= _SCORE_TOLERANCE)

    def _count(self, kind: str, agreed: Array) -> None:
        self._kind = kind
        self._agreed += int(np.count_nonzero(agreed))
        self._decisions += agreed.size

    def powers(self, label: str) -> Array:
        return np.array([x.get(label, (0, 0)) for x in self._powers], float).reshape(-1, 2)

    def quality(
        self, name: str, groups: Sequence[Hashable], beyond: Array, proves: bool
    ) -> OutputQuality:
        """`beyond` is what louder samples add to the mean signal and noise."""
        labels = dict.fromkeys([_ALL, *(label for x in self._powers for label in x)])
        miss = np.ones(2) if self._kind == "exact" else None
        found = {x: sqnr_of(by_group(self.powers(x), groups), proves, miss) for x in labels}
        whole = found[_ALL]
        figures, lows = {label: x.value for label, x in found.items()}, []
        for label, figure, low, limit in self._hidden(whole, beyond, proves):
            if figure < limit:
                figures[label] = min(figure, figures.get(label, figure))
            lows += [low] * (low < limit or label == _LOUDER)
        worst, empty = min(figures, key=figures.__getitem__), self._views.no_evidence
        if empty is not None and figures[worst] >= _DISPROOF_DB:
            return OutputQuality(name, math.nan, _ALL, whole.value, no_evidence=empty)
        agreement = self._agreed / self._decisions if self._decisions else None
        kind = self._kind if self._decisions else None
        low = min([*lows, *(x.low for x in found.values())])
        high = min(x.high for x in found.values())
        if worst not in (*found, _LOUDER):
            high = min(high, 2 * figures[worst] - low)
        return OutputQuality(
            name, figures[worst], worst, whole.value, agreement, kind, empty, low, high
        )

    def _hidden(
        self, whole: Estimate, beyond: Array, proves: bool
    ) -> Iterator[tuple[str, float, float, float]]:
        """What the whole may hide: its name, its figure, the low end, and the level that tells."""
        spread = whole.value - whole.low
        if beyond.any():
            figure = decibels(*(self.powers(_ALL).mean(axis=0) + beyond))
            yield _LOUDER, figure, figure - spread, whole.value - _TELLING_DB / 3
        for tail in self._views.tails if self._samples else ():
            powers = (
                np.hstack(self._samples) if tail.axis is None else self._channels.get(tail.axis)
            )
            if powers is not None and (found := tail.sqnr_db(*powers)) is not None:
                limit = _DISPROOF_DB if tail.only_disproves else math.inf
                low = (found[1] if proves else found[0]) - spread
                yield tail.label, found[0], low, min(whole.value - _TELLING_DB, limit)


def sqnr_of(powers: Array, proves: bool = True, miss: Array | None = None) -> Estimate:
    """From rows of signal and noise. Noise is skewed, so a few samples rarely hold the worst."""
    signal, noise = powers.sum(axis=0) / max(len(powers), 1)
    unseen = np.array([signal, max(3 * noise, 2 * powers[:, 1].max(initial=0) - noise)])
    return estimate(powers, _decibels, proves, unseen if miss is None else miss)


def _decibels(sums: Array) -> Array:
    """As `decibels` gives them, for many pairs of signal and noise."""
    with np.errstate(all="ignore"):
        found = np.nan_to_num(10 * np.log10(sums[:, 0] / sums[:, 1]), nan=-200).clip(-200, 200)
    return np.where(sums[:, 1] == 0, 200.0, found)


def _inputs_of(sample: Feed) -> _Inputs:
    floats = [x for x in sample.values() if x.dtype.kind == "f" and x.ndim]
    rows = next((len(x) for x in sample.values() if x.ndim > 1 and len(x)), 1)
    powers = [row_powers(_ordinary(x, x)[0], rows) for x in floats if len(x) == rows]
    return _Inputs(real_tokens(sample), powers[0] if powers else np.ones(rows))


def _ordinary(exact: Array, found: Array) -> tuple[Array, Array]:
    """Both in float32 at least, with zeros where the float model gives NaN or a mask value."""
    kind = np.promote_types(exact.dtype, np.float32)
    exact, found = exact.astype(kind, copy=False), found.astype(kind, copy=False)
    if exact.size == 0 or (exact.min() > -HUGE and exact.max() < HUGE):
        return exact, found
    usable = np.abs(exact) < HUGE
    return np.where(usable, exact, 0), np.where(usable, found, 0)


def _is_quantity(values: Array) -> bool:
    """Floats are, and so are the narrow integers of a picture or a sound; labels are not."""
    narrow = values.dtype.kind in "iu" and values.itemsize <= 2
    return values.dtype.kind == "f" or (narrow and len(np.unique(values)) > _MOST_LABELS)


def _same_shape(exact: Array, found: Array) -> tuple[Array, Array]:
    """Where the data sets an output's size, as after NMS, what either lacks counts as zeros."""
    if found.shape == exact.shape:
        return exact, found
    if found.ndim != exact.ndim:
        return exact, np.zeros_like(exact)
    shape = np.maximum(exact.shape, found.shape)
    exact, found = (np.pad(x, [(0, n) for n in shape - x.shape]) for x in (exact, found))
    return exact, found


def _power(values: Array) -> float:
    return float(np.einsum("i,i->", flat := values.ravel(), flat, dtype=np.float64))
