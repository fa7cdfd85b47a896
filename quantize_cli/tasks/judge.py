"""Holds a model's answers against the float model's, by the task and by SQNR."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from quantize_cli.data.sample import Metric, Split
from quantize_cli.drivers.answers import kept
from quantize_cli.errors import InputError
from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Agreement, Exhibit, OutputQuality, TaskScore
from quantize_cli.support.lazy import Lazy
from quantize_cli.tasks.signal import Louder, Signal
from quantize_cli.tasks.task import Tally, Task, TaskSetup, row_of_batch, total_of
from quantize_cli.verdict.intervals import Estimate, by_group, estimate

_EXHIBITS = 4  # More make the report longer, and show the same faults.
_STRETCHES = (-2, 2)
"""Times the real error. With the real one, they change five times as many answers to count."""
_FOLDS = 16  # For the interval of a score. Each costs one scoring of all the samples.


class Standing(NamedTuple):
    """What a search knows of one model."""

    closeness_db: float
    """The smooth figure by which it ranks models. Higher is closer to the reference."""
    expected: Mapping[str, Estimate] = {}
    """On further samples, by the name of the gate on each figure."""
    optimism_db: float = 0.0
    """How much closer it is on all these samples than on those that no weight was fitted to."""


@dataclass(frozen=True)
class Judge:
    reference: Sequence[Feed]
    samples: Sequence[Feed]
    given_metric: Metric | None = None
    setup: TaskSetup = field(default_factory=TaskSetup)
    task: Task[Any] | None = None
    holds_sqnr: bool = False
    """Whether a search must reach an SQNR even though there is a task."""

    @cached_property
    def groups(self) -> Sequence[Hashable]:
        return self.samples.groups if isinstance(self.samples, Split) else range(len(self.samples))

    @cached_property
    def signal(self) -> Signal:
        return Signal(self.reference, self.samples, self.setup, self.groups)

    @cached_property
    def units(self) -> float:
        return total_of(self._tallies(self.reference)).units if self.task else 0

    @property
    def task_steers(self) -> bool:
        """Not where the float model's answers hold nothing to agree on, such as no box."""
        return self.units > 0

    @property
    def shows_small_errors(self) -> bool:
        return self.task is not None and self.task.is_sensitive(
            total_of(self._tallies(self.reference))
        )

    @property
    def sqnr_steers(self) -> bool:
        return self.holds_sqnr or not self.task_steers

    def standing(self, answers: Iterable[Feed], louder: Sequence[Louder] = ()) -> Standing:
        """The answers may be to the first few samples only."""
        noises, expected = list[float](), {}
        answers = self._noting(answers, noises)
        answers = kept(answers) if self.holds_sqnr or self._has_margins else answers
        if self.task is not None and self.task_steers:
            total = total_of(tallies := self._tallies(answers))
            closeness_db = decibels(total.weight, total.loss)
            if total.units:
                expected["min-agreement"] = self._forecast(self.task, tallies, answers)
        if self.sqnr_steers:
            outputs = self.signal.qualities(answers, louder, proves=False)
            expected["min-sqnr"] = worst_sqnr(outputs, len(set(self.groups)))
            closeness_db = expected["min-sqnr"].value
        fresh = len(self.samples) - getattr(self.samples, "fitted", 0)
        return Standing(closeness_db, expected, _optimism_db(noises[:fresh], noises[fresh:]))

    def _noting(self, answers: Iterable[Feed], noises: list[float]) -> Iterator[Feed]:
        """The same answers. `noises` gets the error of each one's first float output, in dB."""
        for exact, found in zip(self.reference, answers, strict=False):
            alike = (
                x for x, y in exact.items() if y.dtype.kind == "f" and y.shape == found[x].shape
            )
            for name in list(alike)[:1] or [""]:
                with np.errstate(all="ignore"):
                    error = (found[name] - exact[name]).ravel() if name else np.zeros(0)
                    noises.append(
                        float(10 * np.log10(np.dot(error, error) / np.float64(error.size)))
                    )
            yield found

    def verdict(
        self, answers: Sequence[Feed], places: Sequence[str], floor: float | None
    ) -> tuple[Agreement | None, tuple[Exhibit, ...]]:
        """The agreement, and the worst samples. `floor` takes the place of the task's own."""
        if (task := self.task) is None:
            return None, ()
        tallies = self._tallies(answers)
        total, floor = total_of(tallies), task.floor if floor is None else floor
        found, figures, expected = Estimate(math.nan, math.nan, math.nan), {}, math.nan
        if total.units:
            found, figures = self._agreement(tallies, task.share, True), task.figures(total)
            expected = self._forecast(task, tallies, answers).value
        counted = round(total.units), task.unit, floor, figures, expected
        agreement = Agreement(task.name, task.measure, found.value, found.low, found.high, *counted)
        return agreement, tuple(self._exhibits(task, tallies, answers, places))

    def divergence_by_genre(self, answers: Iterable[Feed]) -> dict[str, float]:
        """Empty unless the model wrote the samples."""
        genres = [x.genre for x in self.samples.samples] if isinstance(self.samples, Split) else []
        if self.task is None or not (genres and all(genres)):
            return {}
        pairs = list(zip(genres, self._tallies(answers), strict=True))
        totals = {x: total_of([y for own, y in pairs if own == x]) for x in dict.fromkeys(genres)}
        return {
            str(x): float(self.task.figures(y).get("KL divergence", math.nan))
            for x, y in totals.items()
        }

    @property
    def _has_margins(self) -> bool:
        return self.task is not None and self.task.has_margins

    def _forecast(
        self, task: Task[Any], tallies: Sequence[Tally], answers: Iterable[Feed]
    ) -> Estimate:
        """On further samples. Where too few answers change to count, larger errors change more."""
        total = total_of(tallies)
        if not task.has_margins:
            return self._agreement(tallies, task.forecast(total))
        sides = [tallies, *(self._tallies(self._stretched(answers, x)) for x in _STRETCHES)]
        times, steadier = 1 + sum(map(abs, _STRETCHES)), []
        for own, *others in zip(*sides, strict=True):
            lost = sum(x.units - x.agreed for x in (own, *others)) / times
            steadier.append(own._replace(agreed=own.units - lost))
        changed, expected = (x.units - x.agreed for x in (total, total_of(steadier)))
        # A count that plainly disagrees is believed.
        is_belied = changed - 2 * math.sqrt(changed) > expected
        return self._agreement(tallies if is_belied else steadier, task.share)

    def _stretched(self, answers: Iterable[Feed], times: float) -> Iterator[Feed]:
        assert self.task is not None
        for exact, found in zip(self.reference, answers, strict=False):
            yield {x: exact[x] + times * (found[x] - exact[x]) for x in self.task.outputs}

    def _agreement(
        self, tallies: Sequence[Tally], share: Callable[[Tally], float], proves: bool = False
    ) -> Estimate:
        """In percent. The errors within one sample go together, as do those within one group."""
        groups = [self.groups[index] for index, n in self._row_counts.items() for _ in range(n)]
        rows = by_group(np.array([[*x[:4], *x.extra.ravel()] for x in tallies]), groups)

        def percents(sums: Array) -> Array:
            drawn = (Tally._make([*x[:4], x[4:].reshape(tallies[0].extra.shape)]) for x in sums)
            return np.array([100 * share(x) if x.units else np.nan for x in drawn])

        miss = np.eye(1, rows.shape[1])[0] * len(self.samples) / len(rows)
        value, low, high, count = estimate(
            rows, percents, proves, miss if self.task and self.task.counted else None
        )
        return Estimate(value, max(low, 0), min(high, 100), count)

    def _exhibits(
        self,
        task: Task[Any],
        tallies: Sequence[Tally],
        answers: Sequence[Feed],
        places: Sequence[str],
    ) -> Iterator[Exhibit]:
        rows = [(index, row) for index, n in self._row_counts.items() for row in range(n)]
        shares = [task.share(x) if x.units else 1 for x in tallies]
        lost = [(x.units * (1 - share), x.loss) for x, share in zip(tallies, shares, strict=True)]
        related = list(self._pairs(answers)) if task.relates else []
        for item in sorted(range(len(lost)), key=lost.__getitem__, reverse=True)[:_EXHIBITS]:
            index, row = rows[item]
            sample, count = self.samples[index], self._row_counts[index]
            exact, found = self._exact[index][row], task.read(answers[index], sample)[row]
            exact, found = related[item] if related else (exact, found)
            feed = row_of_batch(sample, row, count)
            place = places[index] + f", row {row + 1}" * (count > 1)
            panels = task.panel(exact, found, feed), task.panel(found, exact, feed)
            yield Exhibit(place, 100 * float(shares[item]), *panels)

    @cached_property
    def _exact(self) -> Sequence[Sequence[Any]]:
        task = self.task
        assert task is not None
        items = Lazy(len(self.samples), lambda i: task.read(self.reference[i], self.samples[i]))
        return list(items) if task.small_items else items

    @cached_property
    def _row_counts(self) -> dict[int, int]:
        """Filled in as the samples are read."""
        return {}

    @cached_property
    def _shapes(self) -> list[list[tuple[int, ...]]]:
        assert self.task is not None
        return [[answer[name].shape for name in self.task.outputs] for answer in self.reference]

    def _tallies(self, answers: Iterable[Feed]) -> list[Tally]:
        assert self.task is not None
        return self.task.tallies(self._pairs(answers))

    def _pairs(self, answers: Iterable[Feed]) -> Iterator[tuple[Any, Any]]:
        task = self.task
        assert task is not None

        def alone() -> Iterator[tuple[Any, Any]]:
            for index, answer in enumerate(answers):
                shapes = [answer[name].shape for name in task.outputs]
                if task.fixed_shapes and shapes != self._shapes[index]:
                    raise InputError(
                        f"the two models give '{task.outputs[0]}' different shapes, "
                        f"{self._shapes[index][0]} and {shapes[0]}, so they cannot be compared."
                    )
                exact = self._exact[index]
                self._row_counts[index] = len(exact)
                yield from zip(exact, task.read(answer, self.samples[index]), strict=True)

        if not task.relates:
            return alone()
        return zip(*map(task.among, zip(*alone(), strict=True)), strict=True)

    @cached_property
    def metric(self) -> Metric | None:
        given = self.given_metric
        return given.review(self.reference) if given and given.review else given

    def score(self, answers: Sequence[Feed], with_interval: bool = False) -> TaskScore | None:
        if (metric := self.metric) is None:
            return None
        scores = self._float_score, metric.score(answers)
        found = TaskScore(
            metric.name, *scores, len(answers), metric.higher_is_better, metric.error_rate
        )
        if other := metric.beside:
            both = other.score(self.reference), other.score(answers)
            found = replace(found, beside={other.name: both})
        if not with_interval:
            return found
        # Any score will do for this: each fold's part in the drop, with all other answers exact.
        places = {group: place % _FOLDS for place, group in enumerate(dict.fromkeys(self.groups))}
        folds, rows = [places[group] for group in self.groups], []
        for fold in set(folds):
            sides = [answers if own == fold else self.reference for own in folds]
            mixed = replace(found, quantized_score=metric.score(_one_from_each(sides)))
            rows.append((-mixed.drop_percent * len(folds), folds.count(fold)))
        # A score that folds leave as it was is a count, which one more sample could lower.
        # One fold may do that by chance, as in a correlation of ranks.
        is_count = sum(not change for change, _ in rows) > len(rows) // _FOLDS
        miss = np.array([-100, 1]) * len(folds) / len(places) if is_count else None
        gain = estimate(np.array(rows), lambda sums: sums[:, 0] / sums[:, 1], True, miss)
        low, high = (found.drop_percent + gain.value - end for end in (gain.high, gain.low))
        return replace(found, low=low, high=high)

    @cached_property
    def _float_score(self) -> float:
        assert self.metric is not None
        return self.metric.score(self.reference)


def worst_sqnr(outputs: Sequence[OutputQuality], count: int) -> Estimate:
    """An output with no evidence counts with its figure over all values."""
    found = [
        [x.pooled_sqnr_db] * 3 if math.isnan(x.sqnr_db) else [x.sqnr_db, x.low_db, x.high_db]
        for x in outputs
    ]
    value, low, high = map(min, zip(*found, strict=True))
    return Estimate(value, low, high, count)


def _optimism_db(*noises: Sequence[float]) -> float:
    """How much less noise the fitted samples have than the fresh ones, beyond chance."""
    fresh, fitted = (np.array([x for x in side if math.isfinite(x)]) for side in noises)
    if min(len(fresh), len(fitted)) < 2:
        return 0.0
    chance = math.sqrt(np.var([*fresh, *fitted]) * (1 / len(fresh) + 1 / len(fitted)))
    return max(float(fresh.mean() - fitted.mean()) - chance, 0)


def _one_from_each(sides: Sequence[Sequence[Feed]]) -> Sequence[Feed]:
    return Lazy(len(sides), lambda index: sides[index][index])
