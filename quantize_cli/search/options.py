"""Options for the whole model. A layer's own error does not show their worth: each gets a trial."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from quantize_cli.calibrate.collect import observe
from quantize_cli.graph.edit import name_of
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.attention import find_attentions
from quantize_cli.plan.choose import stored
from quantize_cli.plan.costs import time_of
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.types import Choice
from quantize_cli.search.quantizer import Allocation
from quantize_cli.verify.trials import Trials

DB_FOR_TIME = 18  # While a model lacks accuracy, 1% more time must buy a hundredth of this.
_DB_FOR_A_SHARE = 10 / math.log(10)  # Likewise, what 1% less noise is worth.
_STEM_SHARE = 0.1  # Of the multiplications. Convolutions with more are the model, not its stem.
_NEGLIGIBLE = 0.01  # Of the time.
_LONG = 700  # Tokens. With fewer, finding the ranges of queries and keys takes what is gained.
_UNCLIPPED = "To reach the floor, no range clips a peak: this model's signal is in its rare peaks."


def _unclipped(start: Allocation, _: Trials) -> Allocation:
    if not any(choice.spec.static_bits for choice in start.choices.values()):
        return start
    return replace(start.with_ranges(unclipped=True), notes=(*start.notes, _UNCLIPPED))


def _finer_inputs(start: Allocation, _: Trials) -> Allocation:
    """Scales for each token and rotations, where a layer's share of the error is worth the time."""
    draft, times, choices = start.quantizer.draft, start.quantizer.times, start.choices
    own = {n: x for n, x in draft.errors.items() if choices[n].precision in x}
    noise = sum(x[choices[name].precision] for name, x in own.items())
    price = DB_FOR_TIME * noise / _DB_FOR_A_SHARE / (time_of(times, choices) or 1)
    readers, finer = defaultdict(list), dict[str, Choice]()
    for name in own:
        readers[draft.layers[name].input, choices[name].spec].append(name)
    for (_input, now), names in readers.items():
        offered = (x for x in own[names[0]] if PRECISIONS[x].rank >= now.rank)
        costs = {
            x: sum(own[n][x] + price * times[n].by_precision[x] for n in names) for x in offered
        }
        if (best := min(costs, key=costs.__getitem__)) != now.name:
            finer |= dict.fromkeys(names, Choice(best))
    return start.with_choices(finer)


def _two_part_tables(start: Allocation, _: Trials) -> Allocation:
    """It costs no time, and a table's error would hide what the later options gain."""
    draft = start.quantizer.draft
    is_offered = "two-part" in draft.format.steps and not start.quantizer.rounder.mirrors
    tables = (n for n, x in draft.layers.items() if x.kind == "table" and is_offered)
    plain = (name for name in tables if start.choices[name].spec.rank < PRECISIONS["two-part"].rank)
    return start.with_choices(dict.fromkeys(plain, Choice("two-part")))


def _all_rotated(start: Allocation, _: Trials) -> Allocation:
    """A layer's own error hides that of a few quiet channels, on which later ones may depend."""
    errors = start.quantizer.draft.errors
    able = (n for n, x in errors.items() if x.keys() >= {"rotated", start.choices[n].precision})
    return start.with_choices(dict.fromkeys(able, Choice("rotated")))


def _float_stem(start: Allocation, _: Trials) -> Allocation:
    """An integer Conv rounds its output too, which here starts a transformer's residual stream."""
    draft, work = start.quantizer.draft, start.quantizer.work
    stem = [name for name, layer in draft.layers.items() if layer.kind == "conv"]
    is_stem = sum(work[name] for name in stem) < _STEM_SHARE * sum(work.values())
    why = "rounding its output cost more accuracy than it saved time"
    applies = is_stem and draft.format.target.units == "between-layers"
    return start.with_choices(stored(start.choices, stem, why)) if applies else start


def _without(kind: str, start: Allocation, trials: Trials) -> Allocation:
    """Only a task can show that a precaution is needless."""
    draft = start.quantizer.draft
    plain, times = draft.format.precision.name, start.quantizer.times
    names = getattr(draft, kind) if trials.judge.task_steers else ()

    def cost(name: str) -> float:
        return (
            times[name].by_precision[start.choices[name].precision]
            - times[name].by_precision[plain]
        )

    def gain(name: str) -> float:
        own = draft.errors.get(name, {})
        return own.get(plain, 0) - own.get(start.choices[name].precision, math.inf)

    # Most of the error is often in a few layers, which cost next to nothing to keep.
    best = sorted((x for x in sorted(names) if gain(x) > 0), key=lambda x: cost(x) / gain(x))
    spare = _NEGLIGIBLE * time_of(times, start.choices)
    kept = {x for x, spent in zip(best, accumulate(map(cost, best)), strict=True) if spent <= spare}
    return start.with_choices({x: Choice(plain) for x in names if x not in kept})


def _integer_scores(start: Allocation, trials: Trials) -> Allocation:
    quantizer = start.quantizer
    draft, dense = (
        quantizer.draft,
        (x for x in quantizer.draft.layers.values() if x.kind == "dense"),
    )
    # Most models have no layer with that many rows, which spares them a run.
    if not (
        quantizer.may_rewrite and any(quantizer.work[x.name] >= _LONG * x.parameters for x in dense)
    ):
        return start
    operands = {
        name: [name_of(operand(found.product, index)) for index in (0, 1)]
        for name, found in find_attentions(draft.model).items()
        if not {name, found.product.name} & draft.excluded
    }

    def long_in(_: int, taps: Feed) -> set[str]:
        seen = {x: (taps[q], taps[k]) for x, (q, k) in operands.items() if {q, k} <= taps.keys()}
        whole = {name: (q, k) for name, (q, k) in seen.items() if q.ndim == k.ndim == 4}
        return {name for name, (q, k) in whole.items() if min(q.shape[2], k.shape[3]) >= _LONG}

    run = trials.driver.tapping(draft.model, trials.samples[:3], "profiling")
    tensors = [name for pair in operands.values() for name in pair]
    names = frozenset().union(*observe(draft.model, tensors, run, long_in))
    return replace(start, quantizer=replace(quantizer, integer_attention=names)) if names else start


class ModelOption(NamedTuple):
    applied: Callable[[Allocation, Trials], Allocation]
    """It gives the same allocation where it has nothing to change."""
    if_goal_holds: bool | None = None
    """Whether it is tried only if the goal holds, or only if it does not."""
    saving: float = 0.0
    """A share of the time, beyond what the layers' precisions account for."""


MODEL_OPTIONS = (
    ModelOption(_float_stem),
    ModelOption(_two_part_tables, if_goal_holds=False),
    ModelOption(_finer_inputs),
    ModelOption(_all_rotated, if_goal_holds=False),
    ModelOption(_unclipped, if_goal_holds=False),
    ModelOption(partial(_without, "precautions"), if_goal_holds=True),
    ModelOption(partial(_without, "per_token"), if_goal_holds=True),
    ModelOption(_integer_scores, saving=0.05),
)
