"""Runs candidates on the search's samples, and has them judged."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from quantize_cli.data.sample import Metric
from quantize_cli.drivers.answers import kept
from quantize_cli.drivers.driver import Driver
from quantize_cli.numerics.tensors import Feed
from quantize_cli.prune.replay import replaying, with_decisions
from quantize_cli.runtime.session import Optimize
from quantize_cli.tasks.judge import Judge, MakeJudge, Standing


@dataclass(frozen=True)
class Trials:
    reference: ir.Model
    samples: Sequence[Feed]
    driver: Driver
    make_judge: MakeJudge
    optimize: Optimize
    decisions: Collection[str] = ()
    """Tensors that each candidate is to take from the reference."""
    metric: Metric | None = None

    @cached_property
    def judge(self) -> Judge:
        return self.make_judge(kept(self.answers(self.reference)), self.samples, self.metric)

    @cached_property
    def _decided(self) -> Sequence[Feed]:
        return with_decisions(self.reference, self.decisions, self.samples, self.driver)

    def answers(self, model: ir.Model) -> Iterator[Feed]:
        return self.driver.answers(model, self.samples, self.optimize)

    def closeness_db(self, model: ir.Model) -> float:
        return self.standing(model).closeness_db

    def standing(self, model: ir.Model, count: int | None = None) -> Standing:
        """On all the samples, or on the first `count`."""
        model, samples = replaying(model, self.decisions), self._decided[:count]
        return self.judge.standing(self.driver.answers(model, samples, self.optimize))
