"""Inputs that the samples never exercise, such as the state of a stream that is always fresh."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantize_cli.data.sample import Samples
from quantize_cli.drivers.decoder import is_cache
from quantize_cli.drivers.state import is_named_as_state
from quantize_cli.graph.edit import spec_of
from quantize_cli.numerics.tensors import Array
from quantize_cli.support.lazy import chain


class Doubt(NamedTuple):
    """A reason why the figures may not hold in use."""

    warning: str
    against_gates: str | None = None
    """The same in a few words, if it leaves no evidence for a gate on accuracy."""


def idle_input_doubts(samples: Samples, model: ir.Model) -> list[Doubt]:
    outputs = list(map(spec_of, model.graph.outputs))
    every = chain([samples.calibration, samples.check] if samples.held_out else [samples.check])
    first, returned = every[0], {spec.shape[1:] for spec in outputs if spec.shape}
    carried = {
        name
        for name, x in first.items()
        if is_named_as_state(name, outputs) or (x.ndim > 1 and x.shape[1:] in returned)
    }
    idle = {
        name
        for name, x in first.items()
        if x.dtype.kind == "f"
        and (x.size != 1 or is_named_as_state(name, outputs))
        and "mask" not in name.lower()
        # A prompt makes the same keys and values that a cache would hold.
        and not (is_cache(name) and "input_ids" in first)
        # Any other constant is a setting, unless it is named or shaped like something carried.
        and (not x.any() or (len(every) > 1 and name in carried))
    }
    for index in range(1, len(every)):
        if not idle:
            break
        sample = every[index]
        idle = {x for x in idle if x in sample and _is_same(sample[x], first[x])}
    if not idle or samples.synthetic:
        return []
    name, *others = sorted((name for name in first if name in idle), key=lambda x: x not in carried)
    value = "the same" if first[name].any() else "zero" if first[name].size else "empty"
    more = f", as {len(others)} more {'is' if len(others) == 1 else 'are'}" if others else ""
    warning = (
        f"Input '{name}' is {value} in every sample{more}. If it carries a state from call to "
        "call, the figures say nothing about a stream, and the result may be far worse there. "
        "Give whole sequences with --state INPUT=OUTPUT, or samples with real states."
    )
    is_state = name in carried and (value != "the same" or is_named_as_state(name, outputs))
    return [Doubt(warning, f"the state '{name}' is {value} in every sample" if is_state else None)]


def _is_same(values: Array, first: Array) -> bool:
    return np.array_equal(values, first) or not (values.any() or first.any())
