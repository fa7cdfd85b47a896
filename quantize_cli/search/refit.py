"""What `--effort max` adds: a choice of method by the output, and rounding on quantized inputs."""

from collections.abc import Callable, Iterator, Sequence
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
from quantize_cli.search.quantizer import Allocation, Quantizer
from quantize_cli.search.runs import Runs
from quantize_cli.search.saved import Saved
from quantize_cli.support.lazy import evenly
from quantize_cli.support.progress import track

_METHODS = ("auto", "mse", "percentile", "kl", "minmax")
_STAGES = 12  # More follow the error more closely, at three passes each.
_ROWS = 4096  # More steady the fit, and cost time and disk.
_REFINEMENT = "rounding on quantized inputs"


def refitted_allocation(start: Allocation, runs: Runs, saved: Saved | None) -> Allocation:
    """Each change is fitted to some samples, and kept if it helps on others."""
    check, trials = runs.check, runs.trials
    fresh = trials.samples.first(len(trials.samples) - trials.samples.fitted or len(trials.samples))
    trials = replace(trials, samples=fresh)

    def closeness_db(model: ir.Model) -> float:
        return trials.judge.standing(*trials.answers(model, check.arithmetic)).closeness_db

    if check.recipe.strategy.choose_method:
        rivals = [start.with_ranges(method=x) for x in ([saved.method] if saved else _METHODS)]
        built = (x.quantizer.build(x.choices).model for x in track(rivals, "trying methods"))
        start = rivals[0 if saved else int(np.argmax(list(map(closeness_db, built))))]
    places = evenly(check.samples.fit, check.recipe.effort.refit_samples)
    fit = [check.samples.calibration[place] for place in places]
    run = trials.driver.tapping(trials.reference, fit, "reading inputs", 1, check.arithmetic)
    kept = _refit_in_stages(start.quantizer, start.choices, run, closeness_db, saved)
    return replace(start, refitted=tuple(kept))


def _refit_in_stages(
    quantizer: Quantizer,
    choices: Choices,
    run: Pass,
    closeness_db: Callable[[ir.Model], float],
    saved: Saved | None,
) -> Iterator[int]:
    """From the first layers to the last, since each stage changes the inputs of the next."""
    layers, done = quantizer.draft.layers, quantizer.rounder.done
    names = [
        name
        for name, layer in layers.items()
        if layer.is_product
        and not choices[name].spec.is_float
        and not (layer.weight.shared or layer.follows or name in quantizer.rounder.mirrors)
    ]
    model = quantizer.build(choices).model
    best = 0 if saved else closeness_db(model)
    stages = np.array_split(names, min(_STAGES, len(names)) or 1)
    for number, stage in enumerate(track(stages, "refitting")):
        if saved and number not in saved.refitted:
            continue
        before = dict(done)
        for name, rounded in _refit(quantizer, choices, model, [layers[n] for n in stage], run):
            done[name, choices[name].spec] = rounded
        rival = quantizer.build(choices).model
        sqnr_db = best if saved else closeness_db(rival)
        if saved or sqnr_db > best:
            model, best = rival, sqnr_db
            yield number
        else:
            done.update(before)


def _refit(
    quantizer: Quantizer, choices: Choices, quantized: ir.Model, stage: Sequence[Layer], run: Pass
) -> list[tuple[str, RoundedLayer]]:
    samples = [RowSample(stage, _ROWS, range(len(run.feeds))) for _ in range(2)]
    for model, rows in zip((quantizer.draft.model, quantized), samples, strict=True):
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
        rounded = quantizer.rounder.round(target, precision, quantizer.ranges, seen)
        found.append(
            (layer.name, replace(rounded, refinements=(*rounded.refinements, _REFINEMENT)))
        )
    return found
