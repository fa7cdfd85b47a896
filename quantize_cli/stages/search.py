"""The allocator at work, after calibration. `analyze` shares it."""

from dataclasses import replace

from quantize_cli.drivers.answers import kept
from quantize_cli.errors import InputError
from quantize_cli.plan.choose import small_tables
from quantize_cli.plan.types import all_float
from quantize_cli.recipe.resolve import idle_options
from quantize_cli.recipe.variants import VARIANTS
from quantize_cli.result import Analysis
from quantize_cli.search.allocator import allocated
from quantize_cli.search.cost_table import fastest
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.ranking import proposed_overrides, ranked_layers
from quantize_cli.search.refit import refitted_allocation
from quantize_cli.search.runs import Runs
from quantize_cli.search.saved import Saved, with_saved_choices
from quantize_cli.search.spare import spare_notes
from quantize_cli.search.tune import with_measured_times
from quantize_cli.stages.prepare import Baseline
from quantize_cli.verify.check import Check, data_summary, typical
from quantize_cli.verify.idle_inputs import idle_input_doubts

_MOST_ANALYZED = 400  # With more layers, `analyze` too goes by blocks.


def decided(
    start: Allocation, baseline: Baseline, check: Check, saved: Saved | None, variant: str | None
) -> Allocation:
    recipe = check.recipe
    like = (
        check.shared.get(("decided", VARIANTS[variant].follows, baseline.cuts)) if variant else None
    )
    if like and recipe.format.own_operators and not recipe.effort.refit_samples:
        # The same weights, and float16 adds too little to change what the search found.
        start.quantizer.rounder.done.update(like.quantizer.rounder.done)
        if recipe.strategy.raisable_share and not saved and recipe.gates.max_size is None:
            return replace(start, choices=like.choices)
    found = start if all_float(start.choices) else _searched(start, baseline, check, saved)
    return check.shared.once(("decided", variant, baseline.cuts), lambda: found)


def _runs(start: Allocation, baseline: Baseline, check: Check) -> Runs:
    return Runs(baseline.model, sum(start.quantizer.work.values()), check, baseline.pruned)


def _searched(
    start: Allocation, baseline: Baseline, check: Check, saved: Saved | None
) -> Allocation:
    effort, strategy, samples = check.recipe.effort, check.recipe.strategy, check.samples
    if strategy.float_where_faster and not strategy.tune:
        start = fastest(start, "float compute is faster here on this CPU; --tune measures it")
    can_judge = (
        effort.searches and samples.fit and not samples.synthetic and baseline.reference.is_stable
    )
    is_needed = effort.refit_samples or (strategy.hold_floor and not saved)
    runs = _runs(start, baseline, check) if can_judge and is_needed else None
    if runs and effort.refit_samples:
        start = refitted_allocation(start, runs, saved)
    if saved:
        return with_saved_choices(start, saved)
    if strategy.tune:
        sample = typical(samples.calibration or samples.check)
        start = with_measured_times(start, sample, check.driver.briefly(), effort.tuned_regions)
        start = fastest(start, "--tune measured float compute as faster", 1.02)
    if not (runs and strategy.hold_floor):
        return start
    draft, mirrors = start.quantizer.draft, start.quantizer.rounder.mirrors
    smaller = small_tables(draft.layers, mirrors, draft.format)
    tables = {name: start.choices[mirrors.get(name, name)] for name in smaller}
    usual = (name for name, x in tables.items() if x.spec.weight_bits == 8 and not x.pinned)
    found = allocated(start.with_choices({name: smaller[name] for name in usual}), runs)
    notes = (
        ()
        if check.recipe.pruning.shares
        else check.shared.once("spare", lambda: spare_notes(found, runs))
    )
    return replace(found, notes=(*found.notes, *notes))


def analyzed(start: Allocation, baseline: Baseline, check: Check) -> Analysis:
    if not check.samples.calibration:
        raise InputError("`quantize analyze` measures layers on samples. Give some with --data.")
    if all_float(start.choices):
        raise InputError("it has no weighted layer to quantize, so there is nothing to rank.")
    runs = _runs(start, baseline, check)
    final, judge = allocated(start, runs, _MOST_ANALYZED), runs.trials.judge
    found, louder = runs.trials.answers(
        start.quantizer.build(start.choices).model, check.arithmetic
    )
    answers = kept(found)
    agreement, _ = judge.verdict(answers, [""] * len(answers), check.gates.min_agreement)
    doubts = (doubt.warning for doubt in idle_input_doubts(check.samples, check.source.model))
    return Analysis(
        check.source.label,
        data_summary(check.samples),
        judge.standing(answers, louder).closeness_db,
        check.gates.floor_db,
        tuple(ranked_layers(start, final.alone_db, runs)),
        proposed_overrides(final),
        notes=start.notes,
        warnings=(*idle_options(check.recipe), *start.warnings, *start.doubts, *doubts),
        agreement=agreement if judge.task_steers else None,
    )
