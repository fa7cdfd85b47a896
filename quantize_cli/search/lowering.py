"""Faster choices that the floor still allows."""

import contextlib

from quantize_cli.plan.choose import stored
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.search.budget import OutOfRuns
from quantize_cli.search.goal import Goal
from quantize_cli.search.sensitivity import Sensitivity

_WORTHWHILE = 0.03  # Of the model's time. A smaller gain is not worth any accuracy.


def lowered(sensitivity: Sensitivity, choices: Choices, goal: Goal, generates: bool) -> Choices:
    """Puts layers back into plain integers. Each kind of precaution is tried as a whole."""
    if not sensitivity.trials.judge.task_steers:
        return choices
    draft, costs = sensitivity.candidates.draft, sensitivity.candidates.costs
    work, plain = sensitivity.candidates.work, draft.format.precision
    total = sum(work.values()) or 1

    def slowdown(name: str) -> float:
        if name in draft.per_token:
            return costs.per_token_share(draft.layers[name])
        return costs.slowdown(plain, choices[name].spec)

    def saving(names: list[str]) -> float:
        return sum(slowdown(name) * work[name] / total for name in names)

    tokens = () if generates else draft.per_token
    kinds = [[n for n in x if not choices[n].pinned] for x in (draft.precautions, tokens)]
    for names in sorted(kinds, key=saving, reverse=True):
        faster = {**choices, **dict.fromkeys(names, Choice(plain.name))}
        if saving(names) >= _WORTHWHILE and goal.with_room().is_met(sensitivity, faster):
            choices = faster
    return choices


def unmixed(sensitivity: Sensitivity, start: Choices, raised: Choices, goal: Goal) -> Choices:
    """Float compute throughout, where the integer layers that are left would only cost time."""
    candidates = sensitivity.candidates
    layers = candidates.draft.layers
    if not candidates.costs.slow_when_mixed(layers, candidates.work, raised):
        return raised
    convs = [name for name, layer in layers.items() if layer.kind == "conv"]
    reason = f"{goal.reason}, so much must compute in float that the rest is faster there too"
    smallest = stored(start, convs, reason)
    with contextlib.suppress(OutOfRuns):
        if goal.with_room().is_met(sensitivity, smallest):
            return smallest
    return stored(raised, convs, reason)
