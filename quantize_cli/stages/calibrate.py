"""One pass for statistics and sampled rows, and the choices that follow from what it saw."""

import functools
import hashlib
from collections.abc import Mapping

from quantize_cli.calibrate.collect import collect
from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.calibrate.rows import RowSample
from quantize_cli.calibrate.statistics import Statistics
from quantize_cli.calibrate.stats_file import reuse_or_collect
from quantize_cli.calibrate.usage import seen_by_layers, wanted_tensors, work_of
from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.graph.store import fingerprint
from quantize_cli.plan.draft import Draft, choices_for_speed
from quantize_cli.plan.types import Choice
from quantize_cli.recipe.options import PruneOptions
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.rounding.rounder import Rounder
from quantize_cli.search.candidates import Candidates, Proposal
from quantize_cli.verify.stand_in import costs_on

_PRUNING_IN_KEY = ("keep_first", "keep_order", "layers", "score", "tokens")
"""Stored statistics hold the key, so its parts and their order must stay."""


def calibrated(
    draft: Draft, source_sha256: str, samples: Samples, recipe: Recipe, driver: Driver
) -> Proposal:
    plan, options, strategy = draft.widest_plan(), recipe.ranges, recipe.strategy
    layers = [x for x in draft.layers.values() if not draft.choices[x.name].spec.is_float]
    statistics: Mapping[str, Statistics] = {}
    rows, notes, calls = None, list[str](), 1
    if samples.calibration and layers:
        tensors, most = wanted_tensors(draft, plan, layers), recipe.effort.rounding_rows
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
    how = options.method, options.percentile, draft.format, draft.overrides, draft.fixed_scales()
    ranges, costs = Ranges(statistics, plan.shared, *how), costs_on(driver.machine)

    seen = seen_by_layers(draft, ranges)
    work = {n: work_of(x, seen[n], calls) for n, x in draft.layers.items()}
    for layer in draft.layers.values():
        if layer.follows:  # Each has seen the rows of both.
            work[layer.follows], work[layer.name] = max(work[layer.follows], work[layer.name]), 0
    choices = choices_for_speed(draft, work, costs, strategy.fuse_bias, strategy.float_where_faster)
    unreached = [n for n, x in seen.items() if x and not x.count and choices[n].spec.is_integer]
    warning = (
        f"No sample reached {len(unreached)} of the layers, so they have 8-bit weights only and "
        "their accuracy is unchecked. Add samples that take the other branches."
    )
    return Proposal(
        Candidates(draft, ranges, Rounder(draft.layers, driver.machine.threads, rows), work, costs),
        choices | dict.fromkeys(unreached, Choice("weights", "no sample reached it", pinned=True)),
        notes=(*draft.notes, *notes),
        warnings=samples.warnings,
        doubts=(warning,) if unreached else (),
    )


def _model_key(draft: Draft, source_sha256: str, pruning: PruneOptions) -> str:
    """Changes with the source, and with any rewrite that changes the values of its tensors."""
    pruned = [getattr(pruning, f"prune_{name}") for name in _PRUNING_IN_KEY]
    parts = [source_sha256, draft.format.target.units == "all", pruned]
    if pruning.prune_tokens is not None and pruning.prune_merge:
        parts.append("merged")
    if draft.refinements:
        parts += [fingerprint(layer.weight.tensor) for layer in draft.layers.values()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
