"""Holds a model's answers against the float model's, by the task and by SQNR."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from quantize_cli.data.sample import Metric
from quantize_cli.errors import InputError
from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.tensors import Feed
from quantize_cli.result import Agreement, Exhibit, OutputQuality, TaskScore
from quantize_cli.support.lazy import Lazy
from quantize_cli.tasks.intervals import interval
from quantize_cli.tasks.signal import Signal
from quantize_cli.tasks.task import Tally, Task, TaskSetup, row_of_batch, total_of

_EXHIBITS = 4  # More make the report longer, and show the same faults.


class Standing(NamedTuple):
    """What a search knows of one model."""

    closeness_db: float
    """The smooth figure by which it ranks models. Higher is closer to the reference."""
    percent: float | None = None
    """The task's expected agreement."""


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
    def signal(self) -> Signal:
        return Signal(self.reference, self.samples, self.setup)

    def qualities(self, answers: Iterable[Feed]) -> tuple[OutputQuality, ...]:
        """For each output. The answers may be to the first few samples only."""
        return self.signal.qualities(answers)

    @cached_property
    def task_steers(self) -> bool:
        """Not where the float model's answers hold nothing to agree on, such as no box."""
        return self.task is not None and total_of(self._tallies(self.reference)).units > 0

    @property
    def sqnr_steers(self) -> bool:
        return self.holds_sqnr or not self.task_steers

    def standing(self, answers: Iterable[Feed]) -> Standing:
        if self.task is None or not self.task_steers:
            return Standing(self.signal.closeness_db(answers, wary=self.holds_sqnr))
        answers = list(answers) if self.holds_sqnr else answers
        tallies = self._tallies(answers)
        total = total_of(tallies)
        percent = 100 * self.task.expected(tallies) if total.units else 100.0
        if self.holds_sqnr:
            return Standing(self.signal.closeness_db(answers, wary=True), percent)
        return Standing(decibels(total.weight, total.loss), percent)

    def closeness_db(self, answers: Iterable[Feed]) -> float:
        return self.standing(answers).closeness_db

    def verdict(
        self, answers: Sequence[Feed], places: Sequence[str], floor: float | None
    ) -> tuple[Agreement | None, tuple[Exhibit, ...]]:
        """The agreement, and the worst samples. `floor` takes the place of the task's own."""
        if (task := self.task) is None:
            return None, ()
        tallies = self._tallies(answers)
        total, floor = total_of(tallies), task.floor if floor is None else floor
        share, ends, figures = math.nan, (math.nan, math.nan), {}
        if total.units:
            share, ends, figures = task.share(total), interval(task, tallies), task.figures(total)
        percent, low, high = (100 * float(x) for x in (share, *ends))
        agreement = Agreement(
            task.name,
            task.measure,
            percent,
            low,
            high,
            round(total.units),
            task.unit,
            floor,
            figures,
        )
        return agreement, tuple(self._exhibits(task, tallies, answers, places))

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
        for item in sorted(range(len(lost)), key=lost.__getitem__, reverse=True)[:_EXHIBITS]:
            index, row = rows[item]
            sample, count = self.samples[index], self._row_counts[index]
            exact, found = self._exact[index][row], task.read(answers[index], sample)[row]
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
        task = self.task
        assert task is not None

        def pairs() -> Iterator[tuple[Any, Any]]:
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

        return task.tallies(pairs())

    @cached_property
    def metric(self) -> Metric | None:
        given = self.given_metric
        return given.review(self.reference) if given and given.review else given

    def score(self, answers: Sequence[Feed]) -> TaskScore | None:
        if (metric := self.metric) is None:
            return None
        scores = self._float_score, metric.score(answers)
        return TaskScore(
            metric.name, *scores, len(answers), metric.higher_is_better, metric.error_rate
        )

    @cached_property
    def _float_score(self) -> float:
        assert self.metric is not None
        return self.metric.score(self.reference)


MakeJudge: TypeAlias = Callable[[Sequence[Feed], Sequence[Feed], Metric | None], Judge]
"""From the float model's answers, their samples and a metric on those."""
