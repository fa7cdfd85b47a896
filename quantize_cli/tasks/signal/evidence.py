"""Outputs on which agreement with the float model proves nothing."""

from collections.abc import Collection, Sequence

import numpy as np

from quantize_cli.numerics.masks import HUGE
from quantize_cli.numerics.tensors import Array, Feed


def without_evidence(reference: Sequence[Feed], independent: Collection[str]) -> dict[str, str]:
    """For each such output, what the float model gives on every sample."""
    first, found = reference[0], dict[str, str | None]()
    varied: set[str] = set()
    filled: set[str] = set()
    for answer in reference:
        for name in answer.keys() - varied:
            values = answer[name]
            if _usable(values).any():
                filled.add(name)
            if name in filled and _differs(values, first[name], len(reference)):
                varied.add(name)
            found[name] = found.get(name) or ("NaN or infinite" if values.size else None)
    judged = [name for name in first if name not in independent]
    # A label or a count can be the same throughout, where the outputs beside it show the change.
    steady_labels = {name for name in filled if first[name].dtype.kind != "f"}
    excused = varied | (steady_labels if varied.intersection(judged) else set())
    return {
        name: "the same" if name in filled else found[name] or "empty"
        for name in judged
        if name not in excused
    }


def _usable(values: Array) -> Array:
    return (
        np.abs(values.astype(np.float32, copy=False)) < HUGE
        if values.dtype.kind == "f"
        else np.ones(values.shape, bool)
    )


def _differs(values: Array, first: Array, samples: int) -> bool:
    """From the first sample's. One that has no like shows something if its values differ."""
    if samples == 1 or (values.shape != first.shape and values.size and first.size):
        usable = values[_usable(values)]
        return values.size == 1 or bool((usable != usable[:1]).any())
    return not np.array_equal(values, first, equal_nan=values.dtype.kind == "f")
