"""Accuracy that costs little time, taken if one trial shows its worth.

A layer's own error does not show how much the model amplifies it.
"""

import contextlib

from quantize_cli.plan.choose import stored
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.search.budget import OutOfRuns
from quantize_cli.search.goal import Goal
from quantize_cli.search.sensitivity import Sensitivity

_AMPLE_DB = 30.0
"""A model that is this accurate is not slowed down for more."""
_DB_FOR_TIME = 18
"""Each 1% of extra time must buy a hundredth of this."""
_CHANCE_DB, _STEM_CHANCE_DB = 1.0, 0.3
"""A smaller gain may be chance. A stem costs so little that a doubtful gain is taken too."""
_STEM_SHARE = 0.1  # Of the multiplications. Convolutions with more are the model, not its stem.


def with_bargains(
    sensitivity: Sensitivity, choices: Choices, goal: Goal, generates: bool
) -> Choices:
    with contextlib.suppress(OutOfRuns):
        choices = _with_more_per_token(sensitivity, choices, goal, generates)
        choices = _with_float_stem(sensitivity, choices, generates)
    return choices


def _with_float_stem(sensitivity: Sensitivity, choices: Choices, generates: bool) -> Choices:
    """An integer Conv rounds its output too, which here starts a transformer's residual stream."""
    candidates = sensitivity.candidates
    draft, work = candidates.draft, candidates.work
    stem = [name for name, layer in draft.layers.items() if layer.kind == "conv"]
    share = sum(work[name] for name in stem) / (sum(work.values()) + 1)
    if not (0 < share < _STEM_SHARE and draft.format.target.units == "between-layers"):
        return choices
    finer = stored(choices, stem, "rounding its output cost more accuracy than it saved time")
    extra = share * candidates.costs.slowdown(draft.format.precision, PRECISIONS["weights"])
    is_wanted = generates or sensitivity.together_db(choices) < _AMPLE_DB
    needed_db = _needed_db(extra, generates, _STEM_CHANCE_DB)
    return finer if is_wanted and _gains(sensitivity, choices, finer, needed_db) else choices


def _needed_db(extra_time: float, generates: bool, least_db: float) -> float:
    # A loop's time goes into reading the weights for each token, and its errors are fed back.
    return max(least_db, 0 if generates else _DB_FOR_TIME * extra_time)


def _gains(sensitivity: Sensitivity, choices: Choices, finer: Choices, needed_db: float) -> bool:
    return sensitivity.together_db(finer) > sensitivity.together_db(choices) + needed_db


def _with_more_per_token(
    sensitivity: Sensitivity, choices: Choices, goal: Goal, generates: bool
) -> Choices:
    candidates = sensitivity.candidates
    draft, work = candidates.draft, candidates.work
    helped = draft.per_token_helps
    if generates and (draft.per_token or helped):
        # Every layer that widens its input: most are cheap to scale, and a head picks the token.
        static = (x for n, x in draft.layers.items() if choices[n].spec.static_bits == 8)
        helped |= {
            x.name for x in static if x.kind == "dense" and x.parameters > x.weight.inputs**2
        }
    free = [n for n, c in choices.items() if n in helped and not (c.pinned or c.spec.blocks)]
    more = {**choices, **dict.fromkeys(free, Choice("per-token"))}
    extra = sum(work[n] * candidates.costs.per_token_share(draft.layers[n]) for n in free)
    if generates and not goal.is_met(sensitivity, choices):  # Any other cure costs more time.
        return max((choices, more), key=sensitivity.together_db)
    share = extra / (sum(work.values()) + 1)
    is_wanted = sensitivity.together_db(choices) < _AMPLE_DB
    needed_db = _needed_db(share, generates, _CHANCE_DB)
    return more if is_wanted and _gains(sensitivity, choices, more, needed_db) else choices
