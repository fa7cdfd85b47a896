"""What the search aims at: the quality floor, and `--max-drop` if that is set."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir

from quantize_cli.data.sample import Samples
from quantize_cli.drivers.answers import kept
from quantize_cli.plan.types import Choices
from quantize_cli.recipe.options import Gates
from quantize_cli.search.budget import OutOfRuns
from quantize_cli.search.candidates import Proposal
from quantize_cli.search.sensitivity import Sensitivity
from quantize_cli.search.trials import Trials
from quantize_cli.support.lazy import evenly
from quantize_cli.verify.check import ENOUGH_SAMPLES

_MARGIN_DB = 1.5
"""The search sees samples that calibration saw, and others come out a little worse."""
_PEAKS_MARGIN_DB = 2.5
"""Few of a detector's scores are confident, so their error is known less well."""
_ROOM_SHARE = 0.5
"""A precaution is given up only within this share of the disagreement that a search may use."""
_SECOND_OPINION_SAMPLES = 128  # One trial on these costs far less than a needless search.
_NEAR_MISS = 2.5  # Times the allowed disagreement. A count of a few events is off by this much.
_DROP_SHARE = 0.5
"""The share of `--max-drop` that the search may use up, since a task score is noisy."""
_UNDER_PRUNING_DB = 6.0
"""Noise this far under what pruning itself loses is not worth any time."""


@dataclass(frozen=True)
class Goal:
    least_db: float
    least_percent: float
    max_drop: float | None
    scored: Trials
    """On the evaluation samples that the search may use."""
    reason: str
    ample_db: float = math.inf
    floor_percent: float = 0.0
    """The floor itself, above which `least_percent` keeps a margin."""

    def is_met(self, sensitivity: Sensitivity, choices: Choices) -> bool:
        closeness_db, percent = sensitivity.likely(choices)
        agrees = percent is None or percent >= self.least_percent or closeness_db >= self.ample_db
        if closeness_db < self.least_db or not agrees:
            return False
        if self.max_drop is None:
            return True
        sensitivity.budget.spend(len(self.scored.samples))
        model = sensitivity.candidates.build(choices).model
        score = self.scored.judge.score(kept(self.scored.answers(model)))
        return score is None or score.drop_percent <= _DROP_SHARE * self.max_drop

    def without_margin(self) -> Self:
        return replace(self, least_percent=min(self.least_percent, self.floor_percent))

    def with_room(self) -> Self:
        least_percent = 100 - _ROOM_SHARE * (100 - self.least_percent)
        return replace(self, least_percent=least_percent, ample_db=math.inf)


def goal_of(
    gates: Gates, sensitivity: Sensitivity, samples: Samples, unpruned: ir.Model | None
) -> Goal:
    trials, model = sensitivity.trials, sensitivity.candidates.draft.model
    judge, least_db, least_percent, floor, aims = trials.judge, -math.inf, 0.0, 0.0, []
    if judge.sqnr_steers:
        least_db = gates.floor_db + (
            _PEAKS_MARGIN_DB if judge.signal.rests_on_peaks else _MARGIN_DB
        )
        aims.append(f"{gates.floor_db:g} dB")
    if judge.task is not None and judge.task_steers:
        floor = judge.task.floor if gates.min_agreement is None else gates.min_agreement
        least_percent = 100 - judge.task.search_share * (100 - floor)
        aims.append(f"{floor:g}% agreement")
    if unpruned is not None:
        pruning_db, percent = judge.standing(trials.answers(unpruned))
        least_db = min(least_db, pruning_db + _UNDER_PRUNING_DB)
        least_percent = min(least_percent, 50 + (percent or 0) / 2)
    if gates.max_drop is not None:
        aims.append(f"a drop under {gates.max_drop:g}%")
    scored = replace(trials, reference=model, samples=samples.search, metric=samples.search_metric)
    max_drop = None if scored.metric is None else gates.max_drop
    by_default = (
        gates.min_agreement is None and not judge.sqnr_steers and judge.setup.loop != "user"
    )
    ample_db = judge.task.ample_db if judge.task and by_default else math.inf
    reason = f"to reach {' and '.join(aims)}"
    return Goal(least_db, least_percent, max_drop, scored, reason, ample_db, floor)


def on_more_samples(few: Sensitivity, every: Trials) -> Sensitivity | None:
    samples = evenly(every.samples, _SECOND_OPINION_SAMPLES)
    if not few.trials.judge.task_steers or len(samples) <= len(few.trials.samples):
        return None
    return replace(few, trials=replace(every, samples=samples))


def with_second_opinion(
    few: Sensitivity, every: Trials, goal: Goal, choices: Choices
) -> Sensitivity:
    """A near miss on a few samples may be chance. If more of them meet the goal, those are used."""
    if (more := on_more_samples(few, every)) is None:
        return few
    with contextlib.suppress(OutOfRuns):
        lost, allowed = 100 - (few.together(choices).percent or 0), 100 - goal.least_percent
        is_near = allowed < lost < _NEAR_MISS * allowed
        if is_near and few.together_db(choices) < goal.ample_db and goal.is_met(more, choices):
            return more
    return few


def with_missed_tail(
    few: Sensitivity, every: Trials, least_db: float, held: Proposal
) -> Sensitivity | None:
    """On more samples, if they show that the few on which the gate held hid a bad kind."""
    samples = evenly(every.samples, ENOUGH_SAMPLES)
    if len(samples) <= len(few.trials.samples):
        return None
    # The ranking too needs them all, or it would not see the layers that harm that kind.
    more = replace(few, trials=replace(every, samples=samples), samples=len(samples))

    def holds(on: Sensitivity) -> bool:
        same = on if on.candidates is held.candidates else replace(on, candidates=held.candidates)
        return same.together_db(held.choices) >= least_db

    with contextlib.suppress(OutOfRuns):
        if holds(few) and not holds(more):
            return more
    return None
