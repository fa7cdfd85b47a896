"""Runs of the whole job on the search's samples, and how far each is from the goal."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from quantize_cli.drivers.answers import kept
from quantize_cli.numerics.padding import real_tokens
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.layers import find_layers
from quantize_cli.prune.cuts import Pruned
from quantize_cli.runtime.session import Optimize
from quantize_cli.search.goal import Goal, goal_of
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
    def __init__(
        self,
        model: ir.Model,
        work: float,
        check: Check,
        pruned: Pruned | None = None,
        prunes: bool = False,
    ) -> None:
        """`work` is that of one call. Where a search `prunes`, it judges float models."""
        effort, samples, self.check = check.recipe.effort, check.samples, check
        real, choose = real_tokens(samples.choose[0]), samples.choose
        work /= 1 if real is None or prunes else real.mean()
        work = check.driver.length(choose[0]) * (work + _NODE_WORK * len(model.graph))
        affordable = int(effort.trial_work / (work + 1))
        least = effort.task_samples if check.task else _LEAST_SAMPLES
        opening = _OPENING_ROWS * sum(x.parameters for x in find_layers(model).values())
        wanted = affordable, max(affordable // 8, min(int(opening / (work + 1)), affordable))
        many, few = map(min, map(max, wanted, least), _MOST_SAMPLES)
        if prunes:  # It flatters the samples that it fits, and its errors vary more among them.
            many = len(choose) - choose.fitted or many
            few = min(max(2 * few, affordable), _MOST_SAMPLES[1])

        plain = check.trials_on(choose.first(many), model)
        plain = replace(plain, driver=check.driver.briefly())
        room_db = pruned.room_db if pruned else None
        if prunes or room_db is not None:  # They share the room as noise, which is steady and adds.
            plain = replace(plain, holds_sqnr=True)
        self.trials = replace(plain, decisions=pruned.decisions) if pruned else plain
        self._scored = replace(plain, samples=samples.search, metric=samples.search_metric)
        self.arithmetic: Optimize = "all" if prunes else check.arithmetic
        if room_db is not None:
            self.goal = Goal((), "to hold the floor together with pruning", least_db=room_db)
        else:
            judge, source = self.trials.judge, check.source.model
            whole = judge.standing(*plain.answers(source, "all")) if pruned else None
            self.goal = goal_of(check.gates, judge, samples, whole)
        self.is_pruned = pruned is not None
        self.few, self.count = min(few, len(plain.samples)), 0
        self._tried: list[tuple[Allocation, Standing]] = []

    def closeness_db(self, model: ir.Model, feeds: Sequence[Feed] | None = None) -> float:
        """On a few samples. `feeds` stand in for those, if the model starts at a later block."""
        self.count += self.few
        found = self.trials.answers(model, self.arithmetic, self.few, feeds)
        return self.trials.judge.standing(*found).closeness_db

    def excess(self, allocation: Allocation) -> float:
        return self.goal.excess(self.standing(allocation), [x for _, x in self._tried])

    def standing(self, allocation: Allocation, may_stop: bool = True) -> Standing:
        for other, found in self._tried if may_stop else ():
            if other.is_like(allocation):
                return found
        log.debug("trying %s", dict(Counter(x.precision for x in allocation.choices.values())))
        found = self.measured(allocation.quantizer.build(allocation.choices).model, may_stop)
        self._tried.append((allocation, found))
        return found

    def measured(
        self, model: ir.Model, may_stop: bool = True, how: Optimize | None = None
    ) -> Standing:
        judge, how = self.trials.judge, how or self.arithmetic
        answers, louder = self.trials.answers(model, how)
        some: Sequence[Feed] = ()
        for count, clear in (*_LOOKS * may_stop, (len(judge.samples), 0)):
            some = chain([some, kept(itertools.islice(answers, max(count - len(some), 0)))])
            found = judge.standing(some, louder)
            if self.goal.excess(found) > clear and self.goal.is_missed(found):
                break
        if len(some) == len(judge.samples):
            found = found._replace(expected={**found.expected, **self._drop(model, how)})
        self.count += len(some)
        figures = {
            name: f"{x.value:.2f} ({x.low:.2f} to {x.high:.2f})"
            for name, x in found.expected.items()
        }
        log.debug("%.1f dB, %s", found.closeness_db, figures)
        return found

    def _drop(self, model: ir.Model, how: Optimize) -> dict[str, Estimate]:
        if self._scored.metric is None or not self.goal.aims:
            return {}
        self.count += len(self._scored.samples)
        answers = kept(self._scored.answers(model, how)[0])
        score = self._scored.judge.score(answers, with_interval=True)
        return {"max-drop": Estimate(score.drop_percent, score.low, score.high)} if score else {}
