"""What every task offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from quantize_cli.numerics.tensors import Feed
from quantize_cli.result import OutputQuality, TaskScore


@dataclass(frozen=True)
class Metric:
    """A score from labels or the user's function. It gets the answer to each sample, in order."""

    name: str
    score: Callable[[Sequence[Feed]], float]
    higher_is_better: bool = True


@dataclass(frozen=True)
class Task(ABC):
    """Judges a model's answers against the float model's, on the same samples."""

    reference: Sequence[Feed]
    samples: Sequence[Feed]
    metric: Metric | None = None

    @abstractmethod
    def qualities(self, answers: Iterable[Feed]) -> tuple[OutputQuality, ...]:
        """For each output. The answers may be to the first few samples only."""

    @property
    def rests_on_peaks(self) -> bool:
        """Whether what matters is a few large values, as a detector's confident scores are."""
        return False

    def closeness_db(self, answers: Iterable[Feed]) -> float:
        """The smooth figure by which a search ranks models. Higher is closer to the reference."""
        return min(quality.sqnr_db for quality in self.qualities(answers))

    def score(self, answers: Sequence[Feed]) -> TaskScore | None:
        if self.metric is None:
            return None
        scores = self._float_score, self.metric.score(answers)
        return TaskScore(self.metric.name, *scores, len(answers), self.metric.higher_is_better)

    @cached_property
    def _float_score(self) -> float:
        assert self.metric is not None
        return self.metric.score(self.reference)
