"""What `--effort max` adds: a choice of method by the output, and rounding on quantized inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.collect import collect
from quantize_cli.calibrate.rows import RowSample
from quantize_cli.drivers.tapping import Pass
from quantize_cli.graph.store import stash
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import Choices, RoundedLayer
from quantize_cli.rounding.least_squares import refitted
from quantize_cli.search.candidates import Candidates, Proposal
from quantize_cli.search.saved import Saved
from quantize_cli.search.trials import Trials
from quantize_cli.support.lazy import evenly
from quantize_cli.support.progress import track

_METHODS = ("auto", "mse", "percentile", "kl", "minmax")
_STAGES = 12  # More follow the error more closely, at three passes each.
_ROWS = 4096  # More steady the fit, and cost time and disk.
_REFINEMENT = "rounding on quantized inputs"


def polished(
    proposal: Proposal, trials: Trials, count: int, choose_method: bool, saved: Saved | None = None
) -> Proposal:
    """A quarter of `count` samples judge each change, which is fitted to the others."""
    samples, candidates = evenly(trials.samples, count), proposal.candidates
    if len(samples) < 4:
        return proposal
    trials = replace(trials, samples=samples[::4])
    if choose_method and saved:
        candidates = replace(candidates, ranges=replace(candidates.ranges, method=saved.method))
    elif choose_method:
        candidates = _with_best_method(candidates, proposal.choices, trials)
    others = [sample for index, sample in enumerate(samples) if index % 4]
    run = trials.driver.tapping(trials.reference, others, "reading inputs", 1, trials.optimize)
    kept = _refit_in_stages(candidates, proposal.choices, run, trials, saved)
    return replace(proposal, candidates=candidates, refitted=tuple(kept))


def _with_best_method(candidates: Candidates, choices: Choices, trials: Trials) -> Candidates:
    rivals = [replace(candidates, ranges=replace(candidates.ranges, method=m)) for m in _METHODS]
    return max(
        track(rivals, "trying methods"), key=lambda c: trials.closeness_db(c.build(choices).model)
    )


def _refit_in_stages(
    candidates: Candidates, choices: Choices, run: Pass, trials: Trials, saved: Saved | None
) -> Iterator[int]:
    """From the first layers to the last, since each stage changes the inputs of the next.

    A stage is kept only if the model gets better on `trials`, whose samples are not `run`'s.
    """
    layers, done = candidates.draft.layers, candidates.rounder.done
    names = [
        name
        for name, layer in layers.items()
        if layer.is_product
        and not choices[name].spec.is_float
        and not (layer.weight.shared or layer.follows or name in candidates.rounder.mirrors)
    ]
    model = candidates.build(choices).model
    best = 0 if saved else trials.closeness_db(model)
    stages = np.array_split(names, min(_STAGES, len(names)) or 1)
    for number, stage in enumerate(track(stages, "refitting")):
        if saved and number not in saved.refitted:
            continue
        before = dict(done)
        for name, rounded in _refit(candidates, choices, model, [layers[n] for n in stage], run):
            done[name, choices[name].spec] = rounded
        rival = candidates.build(choices).model
        sqnr_db = best if saved else trials.closeness_db(rival)
        if saved or sqnr_db > best:
            model, best = rival, sqnr_db
            yield number
        else:
            done.update(before)


def _refit(
    candidates: Candidates, choices: Choices, quantized: ir.Model, stage: Sequence[Layer], run: Pass
) -> list[tuple[str, RoundedLayer]]:
    samples = [RowSample(stage, _ROWS, len(run.feeds)) for _ in range(2)]
    for model, rows in zip((candidates.draft.model, quantized), samples, strict=True):
        collect(model, (), run, rows)
    found = []
    for layer in stage:
        exact, seen = (rows.of(layer) for rows in samples)
        if exact is None or seen is None or exact.shape != seen.shape:
            continue
        matrix, change = refitted(layer.weight.matrix(), exact, seen, layer.bias is not None)
        weight = replace(layer.weight, tensor=stash(layer.weight.from_matrix(matrix)))
        bias = layer.bias and replace(layer.bias, tensor=stash(layer.bias.tensor.numpy() + change))
        target = replace(layer, weights=(weight,), bias=bias)
        precision = choices[layer.name].spec
        rounded = candidates.rounder.round(target, precision, candidates.ranges, seen)
        found.append(
            (layer.name, replace(rounded, refinements=(*rounded.refinements, _REFINEMENT)))
        )
    return found
