"""The searches that follow calibration: for accuracy, then for speed. `analyze` shares them."""

import math
from dataclasses import replace

from quantize_cli.errors import InputError
from quantize_cli.plan.types import all_float
from quantize_cli.recipe.resolve import Recipe, idle_options
from quantize_cli.result import Analysis
from quantize_cli.search.candidates import Proposal
from quantize_cli.search.floor import Floor
from quantize_cli.search.goal import goal_of
from quantize_cli.search.per_token import with_more_per_token
from quantize_cli.search.polish import polished
from quantize_cli.search.ranking import proposed_overrides, ranked_layers
from quantize_cli.search.sensitivity import sensitivity_of
from quantize_cli.search.trials import Trials
from quantize_cli.search.tune import tuned
from quantize_cli.stages.prepare import Baseline
from quantize_cli.verify.check import Check, data_summary, typical

_MOST_ANALYZED = 400
"""Beyond this many, the milder layers are measured in runs, and share their run's figure."""


def searched(proposal: Proposal, baseline: Baseline, check: Check, recipe: Recipe) -> Proposal:
    effort, strategy, trials = recipe.effort, recipe.strategy, _trials(baseline, check)
    source, samples = check.source.model, check.samples
    has_data = samples.calibration and not samples.synthetic
    if effort.searches and has_data and baseline.witness.is_stable:
        proposal = polished(proposal, trials, effort.polish_samples, strategy.choose_method)
        if strategy.hold_floor:
            sensitivity = sensitivity_of(proposal, trials, effort)
            if baseline.pruned is None:  # Otherwise speed was asked for above all.
                choices = with_more_per_token(sensitivity, proposal.choices)
                proposal = replace(proposal, choices=choices)
            goal = goal_of(recipe.gates, sensitivity, samples, source if baseline.pruned else None)
            proposal = Floor(goal, effort.trials, strategy.size_first).hold(sensitivity, proposal)
    if strategy.tune:
        sample = typical(samples.calibration or samples.check)
        choices = tuned(proposal.candidates, proposal.choices, sample, trials.driver)
        proposal = replace(proposal, choices=choices)
    return proposal


def analyzed(proposal: Proposal, baseline: Baseline, check: Check, recipe: Recipe) -> Analysis:
    choices, source, samples = proposal.choices, check.source, check.samples
    if not samples.calibration:
        raise InputError("`quantize analyze` measures layers on samples. Give some with --data.")
    if all_float(choices):
        raise InputError("it has no weighted layer to quantize, so there is nothing to rank.")
    sensitivity = sensitivity_of(proposal, _trials(baseline, check), recipe.effort)
    quantized = {name: choice for name, choice in choices.items() if not choice.spec.is_float}
    groups = sensitivity.by_group(quantized, _MOST_ANALYZED)
    alone = {name: db + 10 * math.log10(len(g)) for g, db in groups.items() for name in g}
    goal = goal_of(recipe.gates, sensitivity, samples, source.model if baseline.pruned else None)
    floor = Floor(goal, recipe.effort.trials, recipe.strategy.size_first)
    final = (
        choices if goal.is_met(sensitivity, choices) else floor.raised(sensitivity, choices, groups)
    )
    return Analysis(
        source.label,
        data_summary(samples),
        sensitivity.together_db(choices),
        recipe.gates.floor_db,
        tuple(ranked_layers(sensitivity, alone)),
        proposed_overrides(proposal.candidates.draft.overrides, final, alone),
        notes=proposal.notes,
        warnings=(*idle_options(recipe), *proposal.warnings, *proposal.doubts, *check.doubts()),
    )


def _trials(baseline: Baseline, check: Check) -> Trials:
    """As the check judges, but on the calibration samples."""
    decisions, samples = (
        baseline.pruned.decisions if baseline.pruned else (),
        check.samples.calibration,
    )
    return Trials(
        baseline.model, samples, check.driver, check.make_task, check.arithmetic, decisions
    )
