"""Runs models on one split of the samples, beside a float model's answers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantize_cli.data.sample import Metric, Split
from quantize_cli.drivers.answers import kept
from quantize_cli.drivers.driver import Driver, unusable_sample
from quantize_cli.graph.draws import draws_numbers
from quantize_cli.numerics.tensors import Feed
from quantize_cli.prune.replay import replaying
from quantize_cli.runtime.session import Optimize, RunError
from quantize_cli.runtime.taps import with_taps
from quantize_cli.support.lazy import Lazy, chain
from quantize_cli.tasks.judge import Judge
from quantize_cli.tasks.signal import Louder
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verdict.loudness import Loudness, louder_samples
from quantize_cli.verify.stand_in import reference_arithmetic


@dataclass(frozen=True)
class Trials:
    reference: ir.Model
    samples: Split
    driver: Driver
    setup: TaskSetup
    task: Task[Any] | None
    holds_sqnr: bool
    loudness: Sequence[Loudness]
    """Of all the run's samples."""
    metric: Metric | None = None
    decisions: Collection[str] = ()
    """Tensors that each model is to take from the reference."""
    label: str | None = None

    @cached_property
    def judge(self) -> Judge:
        exact = self._exact[len(self._louder) :]
        return Judge(exact, self.samples, self.metric, self.setup, self.task, self.holds_sqnr)

    @property
    def can_resume(self) -> bool:
        """Whether the rest of a model gives the answers, from the inputs of any of its blocks."""
        is_plain = not (self._louder or self.decisions or draws_numbers(self.reference))
        return is_plain and self.driver.can_resume

    def answers(
        self,
        model: ir.Model | Path,
        how: Optimize,
        count: int | None = None,
        feeds: Sequence[Feed] | None = None,
    ) -> tuple[Iterator[Feed], list[Louder]]:
        """To all the samples or the first `count`, and to louder ones."""
        exact = self._exact  # First, since a generation loop follows the model that answers first.
        if feeds and isinstance(model, ir.Model):
            return self.driver.resumed(model, feeds, how), []
        feeds = self._decided[: count and count + len(self._louder)]
        model = model if isinstance(model, Path) else replaying(model, self.decisions)
        found = self.driver.answers(model, feeds, how, self.label)
        return found, [Louder(*x, exact[i], next(found)) for i, x in enumerate(self._louder)]

    @cached_property
    def _louder(self) -> list[tuple[float, Feed]]:
        """One sample can ruin an SQNR, but costs an agreement only its own share."""
        is_needed = self.task is None or self.holds_sqnr
        return list(
            louder_samples(self.samples, self.samples.loudness, self.loudness) if is_needed else ()
        )

    @cached_property
    def _feeds(self) -> Sequence[Feed]:
        return chain([[feed for _, feed in self._louder], self.samples])

    @cached_property
    def _tapped(self) -> Sequence[Feed]:
        """Answers and decisions from one run, since another may break a near tie otherwise."""
        how, model = reference_arithmetic(self.reference), self.reference
        model = with_taps(model, self.decisions, keep_outputs=True)[0] if self.decisions else model
        try:
            return kept(self.driver.answers(model, self._feeds, how, self.label))
        except RunError as error:
            raise unusable_sample(error) from error

    def _part(self, index: int, decided: bool) -> Feed:
        return {x: y for x, y in self._tapped[index].items() if (x in self.decisions) == decided}

    @cached_property
    def _exact(self) -> Sequence[Feed]:
        found = self._tapped
        return Lazy(len(found), partial(self._part, decided=False)) if self.decisions else found

    @cached_property
    def _decided(self) -> Sequence[Feed]:
        if not self.decisions:
            return self._feeds
        return Lazy(len(self._feeds), lambda index: self._feeds[index] | self._part(index, True))
