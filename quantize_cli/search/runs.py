"""Runs of the whole job on the search's samples, and how far each is from the goal."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from quantize_cli.drivers.answers import kept
from quantize_cli.numerics.padding import real_tokens
from quantize_cli.numerics.tensors import Feed
from quantize_cli.prune.tokens import Pruned
from quantize_cli.search.goal import goal_of
from quantize_cli.search.quantizer import Allocation
from quantize_cli.support.lazy import chain
from quantize_cli.support.progress import log
from quantize_cli.tasks.judge import Standing
from quantize_cli.verdict.intervals import Estimate
from quantize_cli.verify.check import Check

_LEAST_SAMPLES = 6, 2  # Without a task: for a verdict, and for a ranking.
_MOST_SAMPLES = 128, 32
_NODE_WORK = 2e5  # The multiplications that take as long as starting one node.
_OPENING_ROWS = 100  # Opening a model takes as long as so many rows through each of its weights.
_LOOKS = (6, 30), (24, 5)
"""A trial stops after so many samples, if they surely miss, by this many times the harm."""


class Runs:
    def __init__(self, start: Allocation, model: ir.Model, pruned: Pruned | None, check: Check):
        effort, samples, self.check = check.recipe.effort, check.samples, check
        real, work = real_tokens(samples.choose[0]), sum(start.quantizer.work.values())
        work /= 1 if real is None else real.mean()
        work = check.driver.length(samples.choose[0]) * (work + _NODE_WORK * len(model.graph))
        affordable = int(effort.trial_work / (work + 1))
        least = effort.task_samples if check.task else _LEAST_SAMPLES
        opening = _OPENING_ROWS * sum(x.parameters for x in start.quantizer.draft.layers.values())
        wanted = affordable, max(affordable // 8, min(int(opening / (work + 1)), affordable))
        many, few = map(min, map(max, wanted, least), _MOST_SAMPLES)

        plain = check.trials_on(samples.choose.first(many), model)
        plain = replace(plain, driver=check.driver.briefly())
        self.trials = replace(plain, decisions=pruned.decisions) if pruned else plain
        self._scored = replace(plain, samples=samples.search, metric=samples.search_metric)
        unpruned = (
            self.trials.judge.standing(*plain.answers(check.source.model, "all"))
            if pruned
            else None
        )
        self.goal = goal_of(check.gates, self.trials.judge, samples, unpruned)
        self.few, self.count = min(few, len(plain.samples)), 0
        self._tried: list[tuple[Allocation, Standing]] = []

    def closeness_db(self, model: ir.Model, feeds: Sequence[Feed] | None = None) -> float:
        """On a few samples. `feeds` stand in for those, if the model starts at a later block."""
        self.count += self.few
        found = self.trials.answers(model, self.check.arithmetic, self.few, feeds)
        return self.trials.judge.standing(*found).closeness_db

    def excess(self, allocation: Allocation) -> float:
        return self.goal.excess(self.standing(allocation), [x for _, x in self._tried])

    def standing(self, allocation: Allocation, may_stop: bool = True) -> Standing:
        for other, found in self._tried if may_stop else ():
            if other.is_like(allocation):
                return found
        model, judge = allocation.quantizer.build(allocation.choices).model, self.trials.judge
        answers, louder = self.trials.answers(model, self.check.arithmetic)
        some: Sequence[Feed] = ()
        for count, clear in (*_LOOKS * may_stop, (len(judge.samples), 0)):
            some = chain([some, kept(itertools.islice(answers, max(count - len(some), 0)))])
            found = judge.standing(some, louder)
            if self.goal.excess(found) > clear and self.goal.is_missed(found):
                break
        if len(some) == len(judge.samples):
            found = found._replace(expected={**found.expected, **self._drop(model)})
        self.count += len(some)
        self._tried.append((allocation, found))
        precisions = Counter(choice.precision for choice in allocation.choices.values())
        figures = {
            name: f"{x.value:.2f} ({x.low:.2f} to {x.high:.2f})"
            for name, x in found.expected.items()
        }
        log.debug("%.1f dB, %s with %s", found.closeness_db, figures, dict(precisions))
        return found

    def _drop(self, model: ir.Model) -> dict[str, Estimate]:
        if self._scored.metric is None:
            return {}
        self.count += len(self._scored.samples)
        answers = kept(self._scored.answers(model, self.check.arithmetic)[0])
        score = self._scored.judge.score(answers, with_interval=True)
        return {"max-drop": Estimate(score.drop_percent, score.low, score.high)} if score else {}
