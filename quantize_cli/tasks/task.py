"""What every task offers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from quantize_cli.numerics.tensors import Feed
from quantize_cli.result import OutputQuality, TaskScore


@dataclass(frozen=True)
class Metric:
    """A score from labels or the user's function. It gets the answer to each sample, in order."""

    name: str
    score: Callable[[Sequence[Feed]], float]
    higher_is_better: bool = True
    review: Callable[[Sequence[Feed]], Metric] | None = None
    """Holds the labels against the float model's answers, and gives the metric to use."""
    note: str | None = None
    doubt: str | None = None
    """Why a drop in this score would prove nothing."""


@dataclass(frozen=True)
class TaskSetup:
    """What a task knows of the model, besides its answers."""

    independent: frozenset[str] = frozenset()
    """Outputs that quantization cannot change."""
    selected: frozenset[str] = frozenset()
    """Outputs whose rows come in an order that near ties can change."""


@dataclass(frozen=True)
class Task(ABC):
    """Judges a model's answers against the float model's, on the same samples."""

    reference: Sequence[Feed]
    samples: Sequence[Feed]
    given_metric: Metric | None = None
    setup: TaskSetup = TaskSetup()

    @abstractmethod
    def qualities(self, answers: Iterable[Feed]) -> tuple[OutputQuality, ...]:
        """For each output. The answers may be to the first few samples only."""

    @property
    def rests_on_peaks(self) -> bool:
        """Whether what matters is a few large values, as a detector's confident scores are."""
        return False

    def closeness_db(self, answers: Iterable[Feed]) -> float:
        """The smooth figure by which a search ranks models. Higher is closer to the reference."""
        found = self.qualities(answers)
        return min(x.pooled_sqnr_db if math.isnan(x.sqnr_db) else x.sqnr_db for x in found)

    @cached_property
    def metric(self) -> Metric | None:
        given = self.given_metric
        return given.review(self.reference) if given and given.review else given

    def score(self, answers: Sequence[Feed]) -> TaskScore | None:
        if self.metric is None:
            return None
        scores = self._float_score, self.metric.score(answers)
        return TaskScore(self.metric.name, *scores, len(answers), self.metric.higher_is_better)

    @cached_property
    def _float_score(self) -> float:
        assert self.metric is not None
        return self.metric.score(self.reference)


MakeTask: TypeAlias = Callable[[Sequence[Feed], Sequence[Feed], Metric | None], Task]
"""From the float model's answers, their samples and a metric on those."""
