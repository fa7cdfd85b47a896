"""Per-token scales on the layers where their worth was unclear, if one trial shows it."""

from quantize_cli.plan.types import Choice, Choices
from quantize_cli.search.goal import Goal
from quantize_cli.search.sensitivity import Sensitivity

_AMPLE_DB = 30.0
"""A model that is this accurate is not slowed down for more."""
_DB_FOR_TIME = 18
"""Each 1% of extra time must buy a hundredth of this."""


def with_more_per_token(
    sensitivity: Sensitivity, choices: Choices, goal: Goal, generates: bool
) -> Choices:
    """A layer's own error does not show how much the model amplifies it; one trial does."""
    candidates = sensitivity.candidates
    draft, work = candidates.draft, candidates.work
    helped = draft.per_token_helps
    if generates and (draft.per_token or helped):
        # Every layer that widens its input: most are cheap to scale, and a head picks the token.
        static = (x for n, x in draft.layers.items() if choices[n].spec.static_bits == 8)
        helped |= {
            x.name for x in static if x.kind == "dense" and x.parameters > x.weight.inputs**2
        }
    free = [n for n in draft.layers if n in helped and not choices[n].pinned]
    more = {**choices, **dict.fromkeys(free, Choice("per-token"))}
    extra = sum(work[n] * candidates.costs.per_token_share(draft.layers[n]) for n in free)
    # A loop's time goes into reading the weights for each token, and its errors are fed back.
    needed_db = max(1.0, 0 if generates else _DB_FOR_TIME * extra / (sum(work.values()) + 1))
    before = sensitivity.together_db(choices)
    if generates and not goal.is_met(sensitivity, choices):  # Any other cure costs more time.
        return more if sensitivity.together_db(more) > before else choices
    gains = before < _AMPLE_DB and sensitivity.together_db(more) > before + needed_db
    return more if gains else choices
