"""Which heads, channels and tokens go: as the user says, as saved, or as the floor allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from quantize_cli.errors import InputError
from quantize_cli.plan.costs import time_of
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.pruner import Pruner
from quantize_cli.prune.stream import UnsuitedToTokenPruning
from quantize_cli.recipe.options import Scope
from quantize_cli.search.climbing import WORTHWHILE, fastest_holding, fastest_proven
from quantize_cli.search.goal import for_pruning
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.runs import Runs
from quantize_cli.search.saved import Saved, saved_cuts
from quantize_cli.search.thinning import Ladder, Steps, token_options, width_options
from quantize_cli.stages.prepare import Baseline
from quantize_cli.verify.check import Check, typical

_NO_SITE = (
    "it has no attention, MLP or convolutional block whose inner tensors only its own layers read"
)
_WHOLE = "Nothing more was pruned, since that would not be clearly faster within the limits."
_TIMINGS = 4  # For --min-speedup. Each takes one quantization.
_SPEED_ROOM = 1.06, 1.15  # Over the limit: enough for the final timing, and no harm for more.
_UNPRUNABLE = 0.25, 0.6
"""Of the time, what lies between the products: until a timing shows it, and at most."""


class Decision(NamedTuple):
    baseline: Baseline
    allocation: Allocation

    @property
    def time(self) -> float:
        return time_of(self.allocation.quantizer.times, self.allocation.choices)

    def noting(self, *notes: str) -> "Decision":
        return self._replace(
            allocation=replace(self.allocation, notes=(*self.allocation.notes, *notes))
        )


Decide = Callable[[Cuts, float | None], Decision]
"""Quantizes the model with these cuts, to at least this closeness if one is given."""


def pruner_for(whole: Baseline, check: Check) -> Pruner:
    samples, recipe = check.samples, check.recipe
    fitting = [x for x, y in recipe.pruning.shares.items() if y == "auto" or x == "--prune-width"]
    if fitting and (samples.synthetic or not samples.held_out):
        raise InputError(
            f"{fitting[0]} fits the model to real samples, and checks it on others. "
            "Give a few hundred different ones with --data."
        )
    # Finding a typical sample reads several, which a run that prunes nothing need not pay for.
    some = samples.calibration or samples.check
    sample = typical(some) if recipe.pruning.shares else whole.reference.sample
    given = len(samples.calibration_ids) + len(samples.check)
    driver, names_layers = whole.reference.driver, recipe.scope != Scope()
    return Pruner(whole.model, recipe.pruning, driver, sample, samples.refit, given, names_layers)


def fixed_cuts(pruner: Pruner, check: Check) -> Cuts:
    """Those for the shares that the user gave."""
    asked, cuts = pruner.options, Cuts()
    if isinstance(asked.prune_tokens, float):
        cuts = Cuts({}, dict.fromkeys(pruner.token_layers(4), asked.prune_tokens))
    if not isinstance(asked.prune_width, float) or asked.prune_width == 1:
        return cuts
    if not pruner.sites:
        raise InputError(f"cannot prune the width: {_NO_SITE}. Leave out --prune-width.")
    options = list(width_options(pruner, _runs(pruner, check)))
    return Ladder(pruner, cuts, options).keeping(asked.prune_width)


def decisions(
    pruner: Pruner, check: Check, saved: Saved | None, decide: Decide
) -> Iterator[Decision]:
    """The one to write. With `auto`, those that prune less follow, for a check that it fails."""
    if saved and (cuts := saved_cuts(saved, pruner)) is not None:
        yield decide(cuts, None)
        return
    if (written := check.shared.get("written cuts")) is not None:  # Variants are one model.
        yield decide(*written)
        return
    base = check.shared.once("fixed cuts", lambda: fixed_cuts(pruner, check))
    start = decide(base, None)
    if not pruner.options.is_auto:
        yield start
        return
    if check.gates.min_speedup is not None and (lack := _lack(start, check)) <= 1:
        yield start.noting("Nothing more was pruned, since --min-speedup is met without that.")
        return
    runs = _runs(pruner, check)
    options, notes = _free_options(pruner, runs)
    if not options:
        yield start.noting(*notes)
        return
    ladder, max_drop = Ladder(pruner, base, options), check.gates.max_drop
    if check.gates.min_speedup is not None:
        yield _fast_enough(ladder, lack, check, decide).noting(*notes)
        return
    rooms = (
        fastest_holding(ladder, start.allocation, runs)
        if max_drop is None
        else fastest_proven(ladder, runs, max_drop)
    )
    for cuts, room_db in rooms:
        # Where precisions had to pay for the pruning, it may have gained nothing.
        if (found := decide(cuts, room_db)).time < (1 - WORTHWHILE) * start.time:
            yield found.noting(*notes)
    yield start.noting(*notes, _WHOLE)


def _runs(pruner: Pruner, check: Check) -> Runs:
    runs = Runs(pruner.model, pruner.work.total, check, prunes=True)
    runs.goal = for_pruning(runs.goal, check.gates, runs.trials.judge)
    return runs


def _free_options(pruner: Pruner, runs: Runs) -> tuple[list[Steps], list[str]]:
    """For each flag that is `auto`, and why there are none."""
    options, notes = list[Steps](), []
    if pruner.options.prune_width == "auto":
        options += width_options(pruner, runs) if pruner.sites else ()
        notes += [f"The width was not pruned: {_NO_SITE}."] * (not pruner.sites)
    if pruner.options.prune_tokens == "auto":
        try:
            options += list(token_options(pruner, runs))
        except UnsuitedToTokenPruning as error:
            notes.append(f"No token was pruned: {error.reason}.")
    return options, notes


def _lack(found: Decision, check: Check) -> float:
    """How many times too slow it is."""
    model = found.allocation.quantizer.finished(found.allocation.choices).model
    (speed,) = check.speeds(check.source.model, model)
    return _SPEED_ROOM[0] * (check.gates.min_speedup or 0) / speed.low


def _fast_enough(ladder: Ladder, lack: float, check: Check, decide: Decide) -> Decision:
    """The least harm that reaches the speed, or else the nearest to it."""
    (fixed, most_fixed), tried = _UNPRUNABLE, dict[int, tuple[float, Decision]]()
    work, own, aim = 1.0, lack, math.sqrt(_SPEED_ROOM[0] / _SPEED_ROOM[1])
    while len(tried) < _TIMINGS:
        wanted = ((fixed + (1 - fixed) * work) * aim / own - fixed) / (1 - fixed)
        # One disturbed timing must not cost the whole model.
        if (place := ladder.within(max(wanted, work / 2))) in tried:
            break
        own = _lack(found := decide(ladder.cuts(place), None), check)
        tried[place], work = (own, found), ladder.works[place]
        if aim**2 < own <= 1 or work >= 1:
            break
        fixed = min(max((own / lack - work) / (1 - work), 0), most_fixed)
    return tried[min(tried, key=lambda x: (max(tried[x][0], 1), x))][1]
