"""Integer scores for long attentions, taken if the model loses next to nothing by them."""

import contextlib
from dataclasses import replace

from quantize_cli.calibrate.collect import observe
from quantize_cli.graph.edit import name_of
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.attention import find_attentions
from quantize_cli.search.budget import OutOfRuns
from quantize_cli.search.candidates import Proposal
from quantize_cli.search.goal import Goal
from quantize_cli.search.sensitivity import Sensitivity

_LONG = 700
"""Tokens. With fewer, finding the ranges of queries and keys takes what the product gains."""
_MOST_LOSS_DB = 0.5
_MEASURED_SAMPLES = 3


def with_integer_attention(sensitivity: Sensitivity, proposal: Proposal, goal: Goal) -> Proposal:
    choices, candidates = proposal.choices, proposal.candidates
    if not (candidates.may_rewrite_attention and (names := _long_ones(sensitivity, proposal))):
        return proposal
    if sensitivity.candidates is not candidates:
        sensitivity = replace(sensitivity, candidates=candidates)
    rival = replace(sensitivity, candidates=replace(candidates, integer_attention=names))
    with contextlib.suppress(OutOfRuns):
        is_close = rival.together_db(choices) > sensitivity.together_db(choices) - _MOST_LOSS_DB
        if is_close and goal.is_met(rival, choices):
            return replace(proposal, candidates=rival.candidates)
    return proposal


def _long_ones(sensitivity: Sensitivity, proposal: Proposal) -> frozenset[str]:
    draft, work, trials = proposal.candidates.draft, proposal.candidates.work, sensitivity.trials
    dense = (x for x in draft.layers.values() if x.kind == "dense")
    if not any(work[x.name] >= _LONG * x.parameters for x in dense):
        return frozenset()  # No layer has that many rows, which spares most models a run.
    operands = {
        name: [name_of(operand(found.product, index)) for index in (0, 1)]
        for name, found in find_attentions(draft.model).items()
        if not {name, found.product.name} & draft.excluded
    }

    def long_in(_: int, taps: Feed) -> set[str]:
        seen = {name: (taps[q], taps[k]) for name, (q, k) in operands.items() if q in taps}
        whole = {name: (q, k) for name, (q, k) in seen.items() if q.ndim == k.ndim == 4}
        return {name for name, (q, k) in whole.items() if min(q.shape[2], k.shape[3]) >= _LONG}

    run = trials.driver.tapping(draft.model, trials.samples[:_MEASURED_SAMPLES], "profiling")
    tensors = [name for pair in operands.values() for name in pair]
    return frozenset().union(*observe(draft.model, tensors, run, long_in))
