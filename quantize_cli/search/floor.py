"""Holds a model to its goal: first with wider ranges, and then with higher precisions."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from quantize_cli.plan.layers import Layer
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.types import Choices, all_float
from quantize_cli.recipe.resolve import Strategy
from quantize_cli.search.budget import OutOfRuns
from quantize_cli.search.candidates import Proposal
from quantize_cli.search.goal import Goal, on_more_samples
from quantize_cli.search.lowering import lowered, unmixed
from quantize_cli.search.mixed_precision import (
    Step,
    fewest_steps,
    rank_steps,
    steps_to_bare_floor,
    taking,
)
from quantize_cli.search.sensitivity import Sensitivity
from quantize_cli.search.trials import Trials

_SIZE_FIRST_SHARE, _SHARE_IN_A_LOOP = 0.3, 0.2
"""Where size comes first, the share of the 4-bit weights that may go to 8 bits. In a generation
loop, size is also the time of each token."""
_NEAR_ENOUGH_DB = 0.3
"""Where the goal is out of reach, steps that together gain less than this are not taken."""
_ROOMY = "To reach the floor, no range clips a peak: this model's signal is in its rare peaks."


@dataclass(frozen=True)
class Floor:
    goal: Goal
    trials: int
    strategy: Strategy
    every: Trials
    """On all the samples, of which a search uses only some."""

    def hold(self, sensitivity: Sensitivity, proposal: Proposal) -> Proposal:
        choices = proposal.choices
        with contextlib.suppress(OutOfRuns):
            if self.goal.is_met(sensitivity, choices):
                faster = lowered(sensitivity, choices, self.goal, self.strategy.generates)
                return replace(proposal, choices=faster)
            if roomy := _with_room(sensitivity, choices):
                notes = (*proposal.notes, _ROOMY)
                proposal = replace(proposal, candidates=roomy.candidates, notes=notes)
                sensitivity = roomy
                if self.goal.is_met(sensitivity, choices):
                    return proposal
            own = proposal.candidates.draft.leading(choices)
            free = {name: c for name, c in own.items() if not (c.pinned or c.spec.is_float)}
            rank = sensitivity.by_role if self.strategy.generates else sensitivity.by_group
            groups = rank(free, self.trials)
            alone_db = {group[0]: db for group, db in groups.items() if len(group) == 1}
            raised = self.raised(sensitivity, choices, groups)
            if self.strategy.float_where_faster:
                raised = unmixed(sensitivity, choices, raised, self.goal)
            return replace(proposal, choices=raised, alone_db=alone_db)
        return proposal

    def raised(
        self, sensitivity: Sensitivity, choices: Choices, groups: Mapping[tuple[str, ...], float]
    ) -> Choices:
        draft, budget = sensitivity.candidates.draft, self.trials // 4
        precisions = (draft.format.eight_bits,) if self.strategy.size_first else draft.format.steps
        generates = self.strategy.generates
        steps = rank_steps(sensitivity, choices, precisions, groups, measures=not generates)
        if self.strategy.size_first:
            share = _SHARE_IN_A_LOOP if generates else _SIZE_FIRST_SHARE
            steps = _affordable(draft.layers, choices, steps, share)
        take = partial(taking, choices, reason=self.goal.reason)
        tried: list[tuple[tuple[bool, float], Sequence[Step]]] = [((False, -math.inf), ())]

        def holds(some: Sequence[Step]) -> bool:
            met = self.goal.is_met(sensitivity, take(some))
            worth = -sum(step.cost for step in some) if met else sensitivity.together_db(take(some))
            if not all_float(take(some)):
                tried.append(((met, worth), some))
            return met

        try:
            if generates:  # A count of changed words is noisy, and must not cost size by chance.
                small = [step for step in steps if PRECISIONS[step.precision].weight_bits <= 8]
                if holds(small):
                    steps = small
                elif self.strategy.size_first:
                    return take(steps)
                elif (barely := self._without_margin(sensitivity, choices, small)) is not None:
                    return take(barely)
            needed = fewest_steps(steps, holds, budget)
            if needed is None or all_float(take(needed)):
                needed = _nearest_miss(sensitivity, choices, steps, budget)
        except OutOfRuns:  # The cheapest that met the goal, or else the closest to it.
            return take(max(tried, key=lambda trial: trial[0])[1])
        return take(needed)

    def _without_margin(
        self, sensitivity: Sensitivity, choices: Choices, steps: list[Step]
    ) -> Sequence[Step] | None:
        """Those of the steps that meet the bare floor, if all of them together do."""
        bare, budget = self.goal.without_margin(), self.trials // 4

        def holds(on: Sensitivity, some: Sequence[Step]) -> bool:
            return bare.is_met(on, taking(choices, some, self.goal.reason))

        if holds(sensitivity, steps):
            return steps_to_bare_floor(steps, partial(holds, sensitivity), budget // 4)
        more = on_more_samples(sensitivity, self.every)
        if more and holds(more, steps):  # At the edge of what they can do, all that help are taken.
            return _nearest_miss(sensitivity, choices, steps, budget)
        return None


def _with_room(tight: Sensitivity, choices: Choices) -> Sensitivity | None:
    """Wider ranges cost no time, so they are tried before any precision is raised."""
    if not any(choice.spec.static_bits for choice in choices.values()):
        return None
    ranges = replace(tight.candidates.ranges, roomy=True)
    roomy = replace(tight, candidates=replace(tight.candidates, ranges=ranges))
    # Detections in new samples set new peaks, which the calibration samples cannot show.
    judge = tight.trials.judge
    if judge.sqnr_steers and judge.signal.rests_on_peaks:
        return roomy
    return roomy if roomy.together_db(choices) > tight.together_db(choices) + 1 else None


def _nearest_miss(
    sensitivity: Sensitivity, choices: Choices, steps: list[Step], budget: int
) -> list[Step]:
    """The goal is out of reach: keep every weight small, and take only steps that still help."""
    fmt = sensitivity.candidates.draft.format
    small = fmt.steps[0] if fmt.precision.floating else fmt.storage
    most_bits = PRECISIONS[small].weight_bits
    steps = [
        s._replace(precision=small) if PRECISIONS[s.precision].weight_bits > most_bits else s
        for s in steps
    ]
    steps = [step for step in steps if step.precision != choices[step.layer].precision]

    def sqnr_db(some: Sequence[Step]) -> float:
        return sensitivity.together_db(taking(choices, some, ""))

    enough = sqnr_db(steps) - _NEAR_ENOUGH_DB
    if sqnr_db(()) >= enough:
        return []
    return fewest_steps(steps, lambda some: sqnr_db(some) >= enough, budget // 4) or steps


def _affordable(
    layers: Mapping[str, Layer], choices: Choices, steps: list[Step], share: float
) -> list[Step]:
    small = sum(layers[name].parameters for name, c in choices.items() if c.spec.weight_bits < 8)
    allowance, taken = share * small, []
    for step in steps:
        if layers[step.layer].parameters <= allowance:
            allowance -= layers[step.layer].parameters
            taken.append(step)
    return taken
