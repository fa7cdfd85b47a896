"""The calibration pass: every sample once through the tapped model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.rows import RowSample
from quantize_cli.calibrate.statistics import Statistics
from quantize_cli.drivers.driver import unusable_sample
from quantize_cli.drivers.tapping import Pass
from quantize_cli.numerics.padding import drop_padding, real_tokens
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.layers import find_layers
from quantize_cli.runtime.session import RunError

Outcome = TypeVar("Outcome")


def collect(
    model: ir.Model, tensors: Sequence[str], run: Pass, rows: RowSample | None = None
) -> dict[str, Statistics]:
    """Statistics for each tensor. `rows`, if given, is filled in the same pass."""
    statistics = {name: Statistics() for name in tensors}

    def summarise(index: int, taps: Feed) -> tuple[dict[str, Statistics], Any]:
        summaries = {name: Statistics.of(taps[name]) for name in tensors if name in taps}
        return summaries, rows and rows.pick(index, taps)

    for summaries, picked in observe(
        model, [*tensors, *(rows.tensors if rows else ())], run, summarise
    ):
        for name, summary in summaries.items():
            statistics[name].merge(summary)
        if rows:
            rows.add(picked)
    return statistics


def observe(
    model: ir.Model, tensors: Collection[str], run: Pass, visit: Callable[[int, Feed], Outcome]
) -> Iterator[Outcome]:
    """`visit(index, tensors)` for each sample, on worker threads, with padded tokens left out.

    Branch copies each get the rows of both.
    """
    layers = find_layers(model)
    spatial = {layer.input for layer in layers.values() if layer.kind == "conv"}
    copies = {
        (layers[x.follows].input, x.input): x.weight.inputs for x in layers.values() if x.follows
    }

    def show(index: int, feed: Feed, taps: Feed) -> Outcome:
        real = real_tokens(feed)
        taps = {name: x if name in spatial else drop_padding(x, real) for name, x in taps.items()}
        for (first, second), width in copies.items():
            if first != second and first in taps and second in taps:
                rows = [taps[name].reshape(1, -1, width) for name in (first, second)]
                taps[first] = taps[second] = np.concatenate(rows, axis=1)
        return visit(index, taps)

    try:
        yield from run.taps(model, tensors, show)
    except RunError as error:
        raise unusable_sample(error) from error
