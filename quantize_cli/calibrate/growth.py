"""Finds the tensors that grow with the length of the input, such as a sum over time."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers import variations
from quantize_cli.drivers.driver import Driver
from quantize_cli.drivers.tapping import Pass
from quantize_cli.graph.edit import input_specs
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import RunError

_GROWTH = 1.3
"""At each doubling of a repeated input. A sum gains 2, its root 1.41, and other tensors nothing."""
_SHORTEST = 8


def growing(model: ir.Model, tensors: Sequence[str], sample: Feed, driver: Driver) -> Iterator[str]:
    """Those of the tensors whose peaks grow along some free axis."""
    if all(x.shape is not None and x.shape.is_static() for x in model.graph.inputs):
        return
    (calls,) = driver.first_calls(model, [sample])
    for stem, part in driver.parts(model).items():
        assert isinstance(part, ir.Model)
        specs = {spec.name: spec for spec in input_specs(part)}
        for feed in calls[stem][:1]:
            for axes in variations.lengths_of(feed, specs):
                yield from _along(part, tensors, feed, axes, driver)


def _along(
    model: ir.Model, tensors: Sequence[str], feed: Feed, axes: Mapping[str, int], driver: Driver
) -> list[str]:
    name, axis = next(iter(axes.items()))
    own = feed[name].shape[axis]
    # A model may refuse a quarter of the sample, or four times all of it.
    for length in [own // 4] * (own // 4 >= _SHORTEST) + [own]:
        start = variations.resized(feed, axes, length)
        feeds = [variations.resized(start, axes, length * times) for times in (1, 2, 4)]
        with contextlib.suppress(RunError):
            run = Pass(feeds, driver.machine, "trying longer inputs")
            seen = defaultdict(list)
            for peaks in run.taps(model, tensors, _peaks):
                for tensor, peak in peaks.items():
                    seen[tensor].append(peak)
            return [tensor for tensor, peaks in seen.items() if _grows(peaks)]
    return []


def _peaks(index: int, feed: Feed, taps: Feed) -> dict[str, float]:
    return {name: float(np.abs(x).max(initial=0)) for name, x in taps.items()}


def _grows(peaks: Sequence[float]) -> bool:
    return all(later > _GROWTH * earlier > 0 for earlier, later in itertools.pairwise(peaks))
