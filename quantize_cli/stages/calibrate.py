"""One pass for statistics and sampled rows, and the choices that follow from what it saw."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantize_cli.calibrate.collect import collect
from quantize_cli.calibrate.half import unsafe_in_float16
from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.calibrate.rows import RowSample
from quantize_cli.calibrate.statistics import Statistics
from quantize_cli.calibrate.stats_file import reuse_or_collect
from quantize_cli.calibrate.usage import seen_by_layers, wanted_tensors, work_of
from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.graph.store import fingerprint
from quantize_cli.plan.draft import Draft, choices_for_speed
from quantize_cli.plan.flat_tails import telling_spans
from quantize_cli.plan.types import Choice
from quantize_cli.recipe.options import PruneOptions
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.rounding.rounder import Rounder
from quantize_cli.search.candidates import Candidates, Proposal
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


def observed(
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
        rows = RowSample(layers, most, len(run.feeds)) if most else None
        fresh = functools.cache(lambda: collect(draft.model, tensors, run, rows))
        key = _model_key(draft, source_sha256, recipe.pruning) if options.stats else ""
        ids = samples.calibration_ids, samples.check_ids
        statistics, notes = reuse_or_collect(options.stats, key, *ids, tensors, fresh)
        if rows is not None:
            fresh()  # Rounding needs rows of the tensors, which no statistics file holds.
    return Observed(statistics, seen_by_layers(draft, statistics, plan), rows, calls, notes)


def before_rescaling(found: Observed, rescaled: Draft) -> Observed:
    """For a variant whose weights are not smoothed, and whose activations get no range."""
    rows = found.rows and found.rows.undoing(rescaled.rescalings)
    return replace(found, statistics={}, rows=rows, notes=())


def proposed(
    draft: Draft, found: Observed, samples: Samples, recipe: Recipe, driver: Driver
) -> Proposal:
    options, strategy, machine = recipe.ranges, recipe.strategy, driver.machine
    how = options.method, options.percentile, draft.format, draft.overrides, draft.fixed_scales()
    plan = draft.widest_plan()
    ranges, costs = (
        Ranges(found.statistics, plan.shared, *how, plan.joints, telling_spans(draft.model)),
        costs_for(draft.format.target, machine),
    )
    seen = {name: found.seen.get(name) for name in draft.layers}
    work = {n: work_of(x, seen[n], found.calls) for n, x in draft.layers.items()}
    for layer in draft.layers.values():
        if layer.follows:  # Each has seen the rows of both.
            work[layer.follows], work[layer.name] = max(work[layer.follows], work[layer.name]), 0
    dense = {name for name, layer in draft.layers.items() if layer.kind == "dense"}
    stepped = dense & driver.token_by_token(draft.model)
    choices = choices_for_speed(
        draft, work, costs, strategy.fuse_bias, strategy.float_where_faster, stepped
    )
    work |= {name: work[name] * costs.lone_row for name in stepped}
    unreached = [n for n, x in seen.items() if x and not x.count and choices[n].spec.is_integer]
    warning = (
        f"No sample reached {len(unreached)} of the layers, so they have 8-bit weights only and "
        "their accuracy is unchecked. Add samples that take the other branches."
    )
    stored = Choice(draft.format.storage, "no sample reached it", pinned=True)
    rounder = Rounder(draft.layers, machine.threads, found.rows, ranges)
    return Proposal(
        Candidates(draft, ranges, rounder, work, costs, strategy.fuse_bias, costs.padding_pays),
        choices | dict.fromkeys(unreached, stored),
        notes=(*draft.notes, *found.notes),
        warnings=samples.warnings,
        doubts=(warning,) if unreached else (),
    )


def unsafe_tensors(model: ir.Model, samples: Samples, driver: Driver) -> frozenset[str]:
    """With no real samples, made-up ones still show what the weights alone make too large."""
    return unsafe_in_float16(model, samples.calibration or samples.check, driver)


def _model_key(draft: Draft, source_sha256: str, pruning: PruneOptions) -> str:
    """Changes with the source, and with any rewrite that changes the values of its tensors."""
    pruned = [getattr(pruning, f"prune_{name}") for name in _PRUNING_IN_KEY]
    parts = [source_sha256, draft.format.target.units == "all", pruned]
    if pruning.prune_tokens is not None and pruning.prune_merge:
        parts.append("merged")
    if draft.refinements:
        parts += [fingerprint(layer.weight.tensor) for layer in draft.layers.values()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
