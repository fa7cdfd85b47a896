"""Mixed precision: raise the precision of as few layers as will reach a goal.

Each possible step, one layer to one higher precision, removes some noise and costs some time or
size. The steps are put in order of noise removed for each unit of cost; a bisection on the real
model finds how many are needed; and those that then prove unnecessary are taken back.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from quantize_cli.plan.choose import possible
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.search.sensitivity import Sensitivity, noise_of
from quantize_cli.support.progress import log

_MEASURED_AT_EACH_RUNG = 8  # The worst layers get a trial for each precision.
_MARGIN_COST = 0.05
"""The share of the model's time that is spent on a margin which no steps can fill."""


class Step(NamedTuple):
    layer: str
    precision: str
    cost: float


def rank_steps(
    sensitivity: Sensitivity,
    choices: Choices,
    precisions: Sequence[str],
    groups: Mapping[tuple[str, ...], float],
    measures: bool = True,
) -> list[Step]:
    """Best value first, given each group's SQNR. A later step for a layer replaces an earlier."""
    draft, work = sensitivity.candidates.draft, sensitivity.candidates.work
    noise = {name: noise_of(db) / len(group) for group, db in groups.items() for name in group}
    worst = sorted(noise, key=noise.__getitem__, reverse=True)[: _MEASURED_AT_EACH_RUNG * measures]
    all_work, all_size = sum(work.values()) or 1, sum(x.parameters for x in draft.layers.values())

    valued: list[tuple[float, Step]] = []
    for name in noise:
        layer, start = draft.layers[name], choices[name].spec
        higher = (PRECISIONS[p] for p in precisions if possible(layer, p, draft.format.target))
        ladder = [] if choices[name].pinned else [p for p in higher if p.rank > start.rank]
        left = {
            rung.name: noise_of(sensitivity.alone_db({name: Choice(rung.name)}))
            if name in worst and not rung.is_float
            else noise[name] * rung.noise_left / start.noise_left
            for rung in ladder
        }
        shares = work[name] / all_work, layer.parameters / all_size
        costs = {p.name: sensitivity.candidates.costs.step_cost(*shares, start, p) for p in ladder}
        valued += _worthwhile_steps(name, noise[name], left, costs)
    valued.sort(key=lambda entry: -entry[0])
    return [step for _, step in valued]


def _worthwhile_steps(
    name: str, noise: float, left: Mapping[str, float], costs: Mapping[str, float]
) -> Iterator[tuple[float, Step]]:
    """Up the ladder, skipping each rung that a higher one beats for value."""
    spent, best_so_far = 0.0, math.inf
    while values := {p: (noise - left[p]) / (costs[p] - spent) for p in left if costs[p] > spent}:
        precision = max(values, key=values.__getitem__)
        best_so_far = min(best_so_far, values[precision])
        yield best_so_far, Step(name, precision, costs[precision])
        noise, spent = left[precision], costs[precision]


def taking(choices: Choices, steps: Sequence[Step], reason: str) -> dict[str, Choice]:
    return {**choices, **{s.layer: Choice(s.precision, reason, raised=True) for s in steps}}


def fewest_steps(
    steps: Sequence[Step], holds: Callable[[Sequence[Step]], bool], budget: int
) -> list[Step] | None:
    """None if even all of them are not enough. `holds` is known to be false for none."""
    log.debug("searching among %d steps", len(steps))
    enough = 1
    while not holds(steps[:enough]):
        if enough >= len(steps):
            return None
        enough *= 4
    count = bisect.bisect_left(
        range(len(steps) + 1),
        True,
        lo=enough // 4 + 1,
        hi=min(enough, len(steps)),
        key=lambda count: holds(steps[:count]),
    )
    kept = list(steps[:count])
    # The last step may be so large that cheaper ones before it are no longer needed.
    for step in sorted(kept[:-1], key=lambda step: -step.cost)[:budget]:
        fewer = [other for other in kept if other != step]
        if holds(fewer):
            kept = fewer
    return kept


def steps_to_bare_floor(
    steps: Sequence[Step], holds: Callable[[Sequence[Step]], bool], budget: int
) -> Sequence[Step]:
    """The floor is in reach and its margin is not: the cheap steps, and what the floor needs."""
    count = bisect.bisect(list(itertools.accumulate(step.cost for step in steps)), _MARGIN_COST)
    cheap, dear = steps[:count], steps[count:]
    if holds(cheap):
        return cheap
    return [*cheap, *(fewest_steps(dear, lambda some: holds([*cheap, *some]), budget) or dear)]
