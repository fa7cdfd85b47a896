"""What the allocator aims at: the requirements, each with the room that fresh samples need."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from quantize_cli.data.sample import Samples
from quantize_cli.numerics.affine import decibels, noise_of
from quantize_cli.recipe.options import Gates
from quantize_cli.tasks.judge import Judge, Standing
from quantize_cli.verdict.intervals import Estimate
from quantize_cli.verdict.requirement import Requirement
from quantize_cli.verify.gates import requirements_of

_CAUTION = 0.65  # Of the 95% interval's reach: nine of ten models that meet this hold in truth.
_MOST_ROOM = 1.5  # Times the fault. A few samples give an interval too wide to steer by.
_COUNT_NOISE = 1.62  # Of a count's root, for nine checks in ten to meet their own bound.
_UNDER_PRUNING_DB = 6.0  # Noise this far under what pruning itself loses is not worth any time.
_PRUNING_CAUTION, _PRUNING_MOST_ROOM = 1.8, 1.75
_CROSSING = 0.4  # Of a normal error's spread: how far it moves a lead towards 0, on average.
_NEAR_DB = 6.0  # Within this, near ties flip in proportion to the size of the noise.


class Aim(NamedTuple):
    requirement: Requirement
    caution: float = _CAUTION
    is_count: bool = False
    most_room: float = _MOST_ROOM

    def excess(self, found: Estimate) -> float:
        """Of the fault that fresh samples may show, over the one allowed."""
        fault = self.requirement.fault
        value, worst = fault(found.value), max(fault(found.low), fault(found.high))
        allowed = max(fault(self.requirement.limit), 1e-30)
        room = min(self.caution * (worst - value), (self.most_room - 1) * max(value, allowed))
        return max(value + room, 0) / allowed if math.isfinite(value) else 1e6


@dataclass(frozen=True)
class Goal:
    aims: Sequence[Aim]
    reason: str
    is_gate: bool = False
    ample_db: float = math.inf
    least_db: float = -math.inf
    """The closeness that it takes, where a check found more harm than these aims did."""

    def excess(self, standing: Standing, others: Sequence[Standing] = ()) -> float:
        """How many times too much harm there is. The goal holds at 1 or less."""
        near = [x for x in others if abs(x.closeness_db - standing.closeness_db) < _NEAR_DB]
        worst = max(_excesses(self.aims, standing, near), default=0) ** 2
        worst /= noise_of(standing.optimism_db)
        worst = min(worst, noise_of(standing.closeness_db - self.ample_db) or math.inf)
        return max(worst, noise_of(standing.closeness_db - self.least_db), 1e-3)

    def is_missed(self, standing: Standing) -> bool:
        known = (x.requirement for x in self.aims if x.requirement.name in standing.expected)
        return any(x.outcome(standing.expected[x.name]) == "missed" for x in known)


def _excesses(aims: Sequence[Aim], own: Standing, near: Sequence[Standing]) -> Iterator[float]:
    """A count is pooled over like trials, or the search would select for luck."""
    for aim in (x for x in aims if x.requirement.name in own.expected):
        pool = near if aim.is_count and near else [own]
        found = [aim.excess(x.expected[aim.requirement.name]) for x in pool]
        sizes = [noise_of((x.closeness_db - own.closeness_db) / 2) for x in pool]
        yield sum(found) / sum(sizes)


def goal_of(gates: Gates, judge: Judge, samples: Samples, pruning: Standing | None) -> Goal:
    """`pruning` is the standing of the model before it was pruned."""
    checked, aims, words = len(samples.check) + samples.unread, [], []
    # The check draws an interval of its own, and that too must lie within a gate.
    for_gate = _CAUTION + math.sqrt(len(judge.samples) / checked)
    if judge.sqnr_steers:
        limit = min(
            gates.floor_db, pruning.closeness_db + _UNDER_PRUNING_DB if pruning else math.inf
        )
        aims.append(
            Aim(Requirement("min-sqnr", limit), _CAUTION if gates.min_sqnr is None else for_gate)
        )
        words.append(f"{gates.floor_db:g} dB")
    if (task := judge.task) is not None and judge.task_steers:
        floor = task.floor if gates.min_agreement is None else gates.min_agreement
        lost, caution = 100 - floor, _CAUTION
        if gates.min_agreement is not None and task.counted:
            events = lost / 100 * judge.units / len(judge.samples) * checked
            lost *= max(1 - _COUNT_NOISE / math.sqrt(events + 1e-9), 0.5) ** 2
        elif gates.min_agreement is not None:
            caution = for_gate
        if pruning and "min-agreement" in pruning.expected:
            lost = max(lost, (100 - pruning.expected["min-agreement"].value) / 2)
        aims.append(Aim(Requirement("min-agreement", 100 - lost), caution, task.counted))
        words.append(f"{floor:g}% agreement")
    if gates.max_drop is not None:
        aims.append(Aim(Requirement("max-drop", gates.max_drop), 1, True))
        words.append(f"a drop under {gates.max_drop:g}%")
    is_gate = (gates.min_sqnr, gates.min_agreement, gates.max_drop) != (None, None, None)
    ample_db = task.ample_db if task and not is_gate and not judge.sqnr_steers else math.inf
    return Goal(aims, f"to reach {' and '.join(words)}", is_gate, ample_db)


def for_pruning(goal: Goal, gates: Gates, judge: Judge) -> Goal:
    """`--max-drop` replaces the floors.

    A model is surest of its training data, where even much pruning changes no answer. The SQNR
    holds it back then, as if the leads on other data were spread evenly up to those seen.
    """
    asked = {x.name for x in requirements_of(gates)}
    aims = [x for x in goal.aims if gates.max_drop is None or x.requirement.name in asked]
    is_given = "min-sqnr" in asked or not judge.task_steers
    counted = [_with_room(x) for x in aims if x.requirement.name != "min-sqnr"]
    noises = [x for x in aims if x.requirement.name == "min-sqnr"]
    if not is_given:
        floors = (x.requirement.limit for x in counted if x.requirement.name == "min-agreement")
        limits = (decibels(1, ((1 - x / 100) / _CROSSING) ** 2) for x in floors)
        noises = [Aim(Requirement("min-sqnr", x)) for x in limits if not judge.shows_small_errors]
    return replace(goal, aims=[*noises, *counted])


def _with_room(aim: Aim) -> Aim:
    """Pruning is searched right up to the limit, where rounding mostly stops well short of it.

    Its errors also come in bursts, which change more answers than their mean size foretells.
    """
    return aim._replace(caution=max(aim.caution, _PRUNING_CAUTION), most_room=_PRUNING_MOST_ROOM)
