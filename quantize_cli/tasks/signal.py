"""The task of last resort: the SQNR of each output against the float model's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.masks import HUGE
from quantize_cli.numerics.padding import drop_padding, real_tokens
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import OutputQuality
from quantize_cli.tasks.task import Task
from quantize_cli.tasks.views import CONFIDENT, Survey, Views

_ALL = "all values"
_MOST_LABELS = 32  # A narrow integer output with more values is a picture or a sound.
_SCORE_TOLERANCE = 0.05  # A score that moves less rarely crosses a user's threshold.
_SCORE_SIGNAL = 0.2
"""Confident scores count as this signal, so that 20 dB is an error of 0.02 on them."""


class Signal(Task):
    @cached_property
    def _real(self) -> list[Array | None]:
        return [real_tokens(sample) for sample in self.samples]

    @cached_property
    def _views(self) -> dict[str, Views]:
        surveys: dict[str, Survey] = {}
        quantities = set()
        for outputs, real in zip(self.reference, self._real, strict=True):
            for name, values in outputs.items():
                survey = surveys.setdefault(name, Survey(name))
                if _is_quantity(values):
                    quantities.add(name)
                if values.dtype.kind == "f":
                    exact = drop_padding(values, real)
                    survey.add(_ordinary(exact, exact)[0])
        return {n: replace(x.views(), quantity=n in quantities) for n, x in surveys.items()}

    @property
    def rests_on_peaks(self) -> bool:
        return any(views.scores is not None for views in self._views.values())

    def qualities(self, answers: Iterable[Feed]) -> tuple[OutputQuality, ...]:
        tallies = {name: _Tally(views) for name, views in self._views.items()}
        for found, exact, real in zip(answers, self.reference, self._real, strict=False):
            for name, tally in tallies.items():
                tally.add(drop_padding(exact[name], real), drop_padding(found[name], real))
        return tuple(tally.quality(name) for name, tally in tallies.items())


TASK = Signal


class _Tally:
    def __init__(self, views: Views) -> None:
        self._views = views
        self._powers: defaultdict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._agreed, self._decisions = 0, 0
        self._kind: str | None = None

    def add(self, exact: Array, found: Array) -> None:
        exact, found = _same_shape(exact, found)
        if exact.size == 0:
            return
        if exact.dtype.kind != "f" and not self._views.quantity:
            same = np.asarray(exact == found)
            self._count("exact", same)
            self._powers[_ALL] += same.size, same.size - np.count_nonzero(same)
            return
        exact, found = _ordinary(exact, found)
        with np.errstate(all="ignore"):
            self._add_views(exact, found - exact)
        if self._views.classes:
            self._count("top-1", exact.argmax(axis=-1) == found.argmax(axis=-1))

    def _add_views(self, exact: Array, error: Array) -> None:
        views = self._views
        self._powers[_ALL] += _power(exact), _power(error)
        if views.centred:
            centred = (x - x.mean(axis=-1, keepdims=True) for x in (exact, error))
            self._powers["centred logits"] += tuple(map(_power, centred))
        for part in views.small:
            self._powers[part.label] += _power(part.of(exact)), _power(part.of(error))
        if views.scores is not None:
            slips = views.scores.of(error)[views.scores.of(exact) > CONFIDENT]
            self._powers[views.scores.label] += _SCORE_SIGNAL**2 * slips.size, _power(slips)
            self._count(views.scores.label, np.abs(slips) <= _SCORE_TOLERANCE)

    def _count(self, kind: str, agreed: Array) -> None:
        self._kind = kind
        self._agreed += int(np.count_nonzero(agreed))
        self._decisions += agreed.size

    def quality(self, name: str) -> OutputQuality:
        pooled = decibels(*self._powers[_ALL])
        figures = {label: decibels(*powers) for label, powers in self._powers.items()}
        worst = min(figures, key=figures.__getitem__)
        agreement = self._agreed / self._decisions if self._decisions else None
        kind = self._kind if self._decisions else None
        return OutputQuality(name, figures[worst], worst, pooled, agreement, kind)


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
