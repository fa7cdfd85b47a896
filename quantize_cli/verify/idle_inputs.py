"""Inputs that the samples never exercise, such as the state of a stream that is always fresh."""

import re
from collections.abc import Iterable

import numpy as np

from quantize_cli.data.sample import Samples
from quantize_cli.numerics.tensors import Array, TensorSpec
from quantize_cli.support.lazy import chain

_STATE = re.compile(r"state|cache|past|hidden|memory|^[hc](_?(\d+|in|x))?$", re.IGNORECASE)


def idle_input_warnings(samples: Samples, outputs: Iterable[TensorSpec]) -> list[str]:
    every = chain([samples.calibration, samples.check] if samples.held_out else [samples.check])
    first, returned = every[0], {spec.shape for spec in outputs}
    idle = {
        name
        for name, x in first.items()
        if x.dtype.kind == "f"
        and x.size != 1
        and "mask" not in name.lower()
        # Any other constant is a setting, unless it is named or shaped like something carried.
        and (not x.any() or (len(every) > 1 and (_STATE.search(name) or x.shape in returned)))
    }
    for index in range(1, len(every)):
        if not idle:
            break
        sample = every[index]
        idle = {x for x in idle if _is_same(sample[x], first[x])}
    if not idle or samples.synthetic:
        return []
    name, *others = (name for name in first if name in idle)
    value = "the same" if first[name].any() else "zero" if first[name].size else "empty"
    more = f", as {len(others)} more {'is' if len(others) == 1 else 'are'}" if others else ""
    return [
        f"Input '{name}' is {value} in every sample{more}. If it carries a state from call to "
        "call, the figures say nothing about a stream, and the result may be far worse there. "
        "Give whole sequences with --state INPUT=OUTPUT, or samples with real states."
    ]


def _is_same(values: Array, first: Array) -> bool:
    return np.array_equal(values, first) or not (values.any() or first.any())
