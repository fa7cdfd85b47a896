"""One pass for statistics and sampled rows, and the choices that follow from what it saw."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import onnx_ir as ir

from quantize_cli.calibrate.collect import collect
from quantize_cli.calibrate.half import unsafe_in_float16
from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.calibrate.rows import RowSample
from quantize_cli.calibrate.statistics import Statistics
from quantize_cli.calibrate.stats_file import reuse_or_collect
from quantize_cli.calibrate.usage import following_values, seen_by_layers, wanted_tensors, work_of
from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.graph.store import fingerprint
from quantize_cli.plan.draft import Draft, choices_for_speed
from quantize_cli.plan.flat_tails import telling_spans
from quantize_cli.plan.types import Choice
from quantize_cli.prune.cuts import Cuts
from quantize_cli.recipe.options import PruneOptions
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.rounding.rounder import Rounder
from quantize_cli.search.quantizer import Allocation, Quantizer
from quantize_cli.verify.check import Check
from quantize_cli.verify.stand_in import costs_for

_PRUNING_IN_KEY = ("keep_first", "keep_order", "layers", "score", "tokens")
"""Stored statistics hold the key, so its parts and their order must stay."""


@dataclass(frozen=True)
class Observed:
    """What calibration saw. Every variant of a model works from one of these."""

    statistics: Mapping[str, Statistics]
    seen: Mapping[str, Statistics | None]
    """Of each layer's input."""
    rows: RowSample | None
    calls: int
    notes: Sequence[str]


def calibrated(draft: Draft, check: Check, driver: Driver, cuts: Cuts) -> Allocation:
    """The first variant calibrates for all that have the same layers."""
    samples, recipe, shared = check.samples, check.recipe, check.shared
    form = tuple(draft.layers), draft.is_rotated, cuts
    if recipe.format.half:
        # With no real samples, made-up ones still show what the weights alone make too large.
        find = partial(unsafe_in_float16, draft.model, samples.calibration or samples.check, driver)
        draft = replace(
            draft, unsafe_in_half=shared.once(("half", recipe.format.opset, form), find)
        )
    found = shared.get(("observed", form))
    found = found or _observed(draft, check.source.sha256, samples, recipe, driver)
    # The others' weights are not smoothed, and their activations get no range.
    rows = found.rows and found.rows.undoing(draft.rescalings)
    shared.setdefault(("observed", form), replace(found, statistics={}, rows=rows, notes=()))
    start = _first_allocation(draft, found, samples, recipe, check.driver)
    start.quantizer.rounder.checkpoint = check.checkpoint
    return start


def rounded_blindly(draft: Draft, threads: int) -> ir.Model:
    """With no sample, for precisions that need no range."""
    ranges = Ranges({}, {}, "auto", 100, draft.format, draft.overrides, {}, {}, {})
    rounder = Rounder(draft.layers, threads, None, ranges)
    return Quantizer(draft, ranges, rounder, {}, {}).build(draft.choices).model


def _observed(
    draft: Draft, source_sha256: str, samples: Samples, recipe: Recipe, driver: Driver
) -> Observed:
    plan, options = draft.widest_plan(), recipe.ranges
    layers = [x for x in draft.layers.values() if not draft.choices[x.name].spec.is_float]
    statistics: Mapping[str, Statistics] = {}
    rows, notes, calls = None, list[str](), 1
    if samples.calibration and layers:
        tensors = wanted_tensors(draft, plan, layers)
        most = recipe.effort.rounding_rows * (draft.format.precision.weight_bits <= 8)
        run = driver.tapping(
            draft.model, samples.calibration, "calibrating", recipe.data.batch_size
        )
        calls = len(run.feeds)
        # A stream's sample makes many calls, of which the pass takes an even share.
        fit, count = set(samples.fit), len(samples.calibration)
        fitted = [index for index in range(calls) if index * count // calls in fit]
        rows = RowSample(layers, most, fitted) if most else None
        fresh = cache(lambda: collect(draft.model, tensors, run, rows))
        key = _model_key(draft, source_sha256, recipe.pruning) if options.stats else ""
        ids = samples.calibration_ids, samples.check_ids
        statistics, notes = reuse_or_collect(options.stats, key, *ids, tensors, fresh)
        if rows is not None:
            fresh()  # Rounding needs rows of the tensors, which no statistics file holds.
    return Observed(statistics, seen_by_layers(draft, statistics, plan), rows, calls, notes)


def _first_allocation(
    draft: Draft, found: Observed, samples: Samples, recipe: Recipe, driver: Driver
) -> Allocation:
    options, strategy, machine = recipe.ranges, recipe.strategy, driver.machine
    how = options.method, options.percentile, draft.format, draft.overrides, draft.fixed_scales()
    plan, spans = draft.widest_plan(), {**telling_spans(draft.model), **draft.spans}
    ranges = Ranges(found.statistics, plan.shared, *how, plan.joints, spans)
    costs = costs_for(draft.format.target, machine)
    seen = {name: found.seen.get(name) for name in draft.layers}
    work = {n: work_of(x, seen[n], found.calls) for n, x in draft.layers.items()}
    for layer in draft.layers.values():
        if layer.follows:  # Each has seen the rows of both.
            work[layer.follows], work[layer.name] = max(work[layer.follows], work[layer.name]), 0
    dense = {name for name, layer in draft.layers.items() if layer.kind == "dense"}
    stepped = dense & driver.token_by_token(draft.model)
    choices = choices_for_speed(draft, work, costs, strategy.fuse_bias, stepped)
    work |= {name: work[name] * costs.lone_row for name in stepped}
    following = following_values(draft, found.statistics, plan, found.calls)
    table = costs if strategy.float_where_faster else costs.for_integer_hardware()
    times = {
        n: table.times(x, work[n], following[n], n in draft.needless_if_rotated, driver.steps)
        for n, x in draft.layers.items()
    }
    unreached = [n for n, x in seen.items() if x and not x.count and choices[n].spec.is_integer]
    warning = (
        f"No sample reached {len(unreached)} of the layers, so they have 8-bit weights only and "
        "their accuracy is unchecked. Add samples that take the other branches."
    )
    stored = Choice(draft.format.storage, "no sample reached it", pinned=True)
    rounder = Rounder(draft.layers, machine.threads, found.rows, ranges, draft.needless_if_rotated)
    return Allocation(
        Quantizer(draft, ranges, rounder, work, times, strategy.fuse_bias, costs.padding_pays),
        choices | dict.fromkeys(unreached, stored),
        notes=(*draft.notes, *found.notes),
        warnings=samples.warnings,
        doubts=(warning,) if unreached else (),
    )


def _model_key(draft: Draft, source_sha256: str, pruning: PruneOptions) -> str:
    """Changes with the source, and with any rewrite that changes the values of its tensors."""
    pruned = [getattr(pruning, f"prune_{name}") for name in _PRUNING_IN_KEY]
    parts = [source_sha256, draft.format.target.units == "all", pruned]
    if pruning.prune_tokens is not None and pruning.prune_merge:
        parts.append("merged by keys")
    if draft.refinements or pruning.prune_width is not None:
        parts += [fingerprint(layer.weight.tensor) for layer in draft.layers.values()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
