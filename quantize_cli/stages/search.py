"""The searches that follow calibration: for accuracy, then for speed. `analyze` shares them."""

import math
import sys
from dataclasses import replace

from quantize_cli.drivers.answers import kept
from quantize_cli.errors import InputError
from quantize_cli.plan.types import Choices, all_float
from quantize_cli.recipe.resolve import Recipe, idle_options
from quantize_cli.result import Agreement, Analysis
from quantize_cli.search.attention import with_integer_attention
from quantize_cli.search.bargains import with_bargains
from quantize_cli.search.budget import Budget, budget_of
from quantize_cli.search.candidates import Proposal
from quantize_cli.search.floor import Floor
from quantize_cli.search.goal import goal_of, with_missed_tail, with_second_opinion
from quantize_cli.search.polish import polished
from quantize_cli.search.ranking import proposed_overrides, ranked_layers
from quantize_cli.search.saved import Saved, with_saved_choices
from quantize_cli.search.sensitivity import Sensitivity, sensitivity_of
from quantize_cli.search.trials import Trials
from quantize_cli.search.tune import tuned
from quantize_cli.stages.prepare import Baseline
from quantize_cli.verify.check import Check, data_summary, typical

_MOST_ANALYZED = 400
"""Beyond this many, the milder layers are measured in runs, and share their run's figure."""
_SCORED_TRIALS = 32
"""With --max-drop, the budget grows by so many passes over the labelled samples."""
_OUT_OF_RUNS = (
    "The search used up its budget of {:,} model runs, and kept the best model that it had found. "
    "--effort max has a larger one."
)


def searched(proposal: Proposal, baseline: Baseline, check: Check, recipe: Recipe) -> Proposal:
    effort, strategy, trials = recipe.effort, recipe.strategy, _trials(baseline, check)
    samples = check.samples
    has_data = samples.calibration and not samples.synthetic
    if effort.searches and has_data and baseline.witness.is_stable:
        proposal = polished(proposal, trials, effort.polish_samples, strategy.choose_method)
        if strategy.hold_floor:
            with budget_of(effort.runs + _SCORED_TRIALS * len(samples.search)) as budget:
                proposal = _held_to_floor(proposal, baseline, check, recipe, budget)
            notes = (*proposal.notes, *[_OUT_OF_RUNS.format(budget.runs)] * budget.ran_out)
            proposal = replace(proposal, runs=budget.spent, notes=notes)
    if strategy.tune:
        sample = typical(samples.calibration or samples.check)
        choices = tuned(
            proposal.candidates, proposal.choices, sample, trials.driver, effort.tuned_regions
        )
        proposal = replace(proposal, choices=choices)
    return proposal


def replayed(
    proposal: Proposal, baseline: Baseline, check: Check, recipe: Recipe, saved: Saved
) -> Proposal:
    count, choose_method = recipe.effort.polish_samples, recipe.strategy.choose_method
    proposal = polished(proposal, _trials(baseline, check), count, choose_method, saved)
    return with_saved_choices(proposal, saved)


def _held_to_floor(
    proposal: Proposal, baseline: Baseline, check: Check, recipe: Recipe, budget: Budget
) -> Proposal:
    trials, effort = _trials(baseline, check), recipe.effort
    sensitivity = sensitivity_of(proposal, trials, effort, budget, check.task is not None)
    unpruned = check.source.model if baseline.pruned else None
    goal = goal_of(recipe.gates, sensitivity, check.samples, unpruned)
    # A task says how much accuracy is enough, and pruning that speed comes first.
    generates = recipe.strategy.generates
    if baseline.pruned is None and (sensitivity.trials.judge.sqnr_steers or generates):
        finer = with_bargains(sensitivity, proposal.choices, goal, generates)
        proposal = replace(proposal, choices=finer)
    if not recipe.strategy.size_first:
        sensitivity = with_second_opinion(sensitivity, trials, goal, proposal.choices)
    floor, gate_db = Floor(goal, effort.trials, recipe.strategy, trials), recipe.gates.min_sqnr
    held = floor.hold(sensitivity, proposal)
    if gate_db is not None and (
        more := with_missed_tail(sensitivity, trials, min(gate_db, goal.least_db), held)
    ):
        sensitivity, held = more, floor.hold(more, proposal)
    return with_integer_attention(sensitivity, held, goal)


def analyzed(proposal: Proposal, baseline: Baseline, check: Check, recipe: Recipe) -> Analysis:
    choices, source, samples = proposal.choices, check.source, check.samples
    if not samples.calibration:
        raise InputError("`quantize analyze` measures layers on samples. Give some with --data.")
    if all_float(choices):
        raise InputError("it has no weighted layer to quantize, so there is nothing to rank.")
    unlimited = Budget(sys.maxsize)  # The number of layers bounds an analysis.
    trials, has_task = _trials(baseline, check), check.task is not None
    sensitivity = sensitivity_of(proposal, trials, recipe.effort, unlimited, has_task)
    own = proposal.candidates.draft.leading(choices)
    quantized = {name: choice for name, choice in own.items() if not choice.spec.is_float}
    groups = sensitivity.by_group(quantized, _MOST_ANALYZED)
    alone = {name: db + 10 * math.log10(len(g)) for g, db in groups.items() for name in g}
    goal = goal_of(recipe.gates, sensitivity, samples, source.model if baseline.pruned else None)
    floor = Floor(goal, recipe.effort.trials, recipe.strategy, trials)
    final = (
        choices if goal.is_met(sensitivity, choices) else floor.raised(sensitivity, choices, groups)
    )
    doubts = (doubt.warning for doubt in check.doubts())
    return Analysis(
        source.label,
        data_summary(samples),
        sensitivity.together_db(choices),
        recipe.gates.floor_db,
        tuple(ranked_layers(sensitivity, alone)),
        proposed_overrides(proposal.candidates.draft.overrides, final, alone),
        notes=proposal.notes,
        warnings=(*idle_options(recipe), *proposal.warnings, *proposal.doubts, *doubts),
        agreement=_agreement(sensitivity, choices, recipe.gates.min_agreement),
    )


def _agreement(sensitivity: Sensitivity, choices: Choices, floor: float | None) -> Agreement | None:
    trials = sensitivity.trials
    if not trials.judge.task_steers:
        return None
    answers = kept(trials.answers(sensitivity.candidates.build(choices).model))
    return trials.judge.verdict(answers, [""] * len(answers), floor)[0]


def _trials(baseline: Baseline, check: Check) -> Trials:
    """As the check judges, but on the calibration samples."""
    decisions, samples = (
        baseline.pruned.decisions if baseline.pruned else (),
        check.samples.calibration,
    )
    return Trials(
        baseline.model,
        samples,
        check.driver.briefly(),
        check.make_judge,
        check.arithmetic,
        decisions,
    )
