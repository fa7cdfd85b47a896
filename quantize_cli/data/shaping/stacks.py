"""Deciding whether named arrays are one sample or a stack of many."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from quantize_cli.data.formats.npy import StoredArray
from quantize_cli.data.sample import Context, Sample, UnfedInputs
from quantize_cli.data.shaping.conform import (
    Shape,
    conform,
    fits,
    fits_as_row,
    fixed_size,
    shape_error,
    show_inputs,
)
from quantize_cli.data.shaping.sequences import sequence
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.lazy import Lazy

UNNAMED = "arr_0"
"""The key of an array that was saved without a name, as np.savez has it."""

_SMALL_BATCH = 8  # A feed with more rows is split, so that memory stays flat.
_BATCH_AXIS = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_OTHER_AXIS = re.compile(r"seq|time|len|frame|step|token|node|edge|point|^t$", re.IGNORECASE)

Arrays = Mapping[str, Array | StoredArray]


def split(
    arrays: Arrays, context: Context, where: str, *, alone: bool, file: Path | None = None
) -> Sequence[Sample]:
    """The samples in `arrays`, which are either all the data (`alone`) or one item of many."""
    if given := [spec for spec in context.optional if spec.name in arrays]:
        context = replace(context, inputs=(*context.inputs, *given))
    named = _by_input(arrays, context, where)
    if context.sequences:
        return [Sample(where, lambda: sequence(named, context.inputs, where), file=file)]
    shapes = {name: array.shape for name, array in named.items()}
    stacked = _stacked_inputs(shapes, context.inputs, where, alone)
    count = shapes[stacked[0]][0] if stacked else 1
    first = context.inputs[0]
    batched = fits(shapes[first.name], first) and len(shapes[first.name]) > 1
    rows = shapes[first.name][0] if batched and not stacked else 1

    def sample(index: int) -> Sample:
        place = f"{where}[{index}]" if count > 1 else where

        def read() -> Feed:
            parts = {name: a[index if name in stacked else ...] for name, a in named.items()}
            return conform(parts, context.inputs, place)

        return Sample(place, read, file=file if count == 1 else None, rows=rows)

    return Lazy(count, sample)


def _by_input(arrays: Arrays, context: Context, where: str) -> Arrays:
    names = [spec.name for spec in context.inputs]
    if list(arrays) == [UNNAMED] and UNNAMED not in names:
        if len(names) == 1:
            return {names[0]: arrays[UNNAMED]}
        raise UnfedInputs(
            f"{where}: is one unnamed array, but the model takes {show_inputs(context.inputs)}. "
            "Name each array, as np.savez(path, **feed) does, or give --data INPUT=PATH for each.",
            names[1:],
        )
    if missing := [name for name in names if name not in arrays]:
        raise UnfedInputs(
            f"{where}: has no array for input {missing[0]}; it has "
            f"{', '.join(list(arrays)[:8]) or 'none'}. "
            f"Name the arrays after the inputs: {show_inputs(context.inputs)}. "
            "For a stream's state, give --state INPUT=OUTPUT.",
            missing,
        )
    if extra := [name for name in arrays if name not in names]:
        kind = "that are states, or not inputs," if context.sequences else "that are not inputs"
        context.notes.append(f"Arrays {kind} were not used: {', '.join(extra[:8])}.")
    return {name: arrays[name] for name in names}


def _stacked_inputs(
    shapes: Mapping[str, Shape], inputs: Sequence[TensorSpec], where: str, alone: bool
) -> list[str]:
    """The inputs whose first axis counts samples. The others are the same in each sample."""
    counts: dict[str, int] = {}
    for spec in inputs:
        shape = shapes[spec.name]
        if not fits(shape, spec) and not fits_as_row(shape, spec):
            if not _can_stack(shape, spec):
                raise shape_error(shape, spec, where)
            counts[spec.name] = shape[0]
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"{where}: the sample counts differ: {listed}. Stack the same number.")
    if not counts and not _is_batch_of_samples(shapes, inputs, alone):
        return []
    count = next(iter(counts.values())) if counts else shapes[inputs[0].name][0]
    free = [spec for spec in inputs if fixed_size(spec, 0) is None and spec.name not in counts]
    alike = [
        s.name for s in free if shapes[s.name][:1] == (count,) and _can_stack(shapes[s.name], s)
    ]
    return [*counts, *alike]


def _can_stack(shape: Shape, spec: TensorSpec) -> bool:
    return bool(shape) and (fits(shape[1:], spec) or fits_as_row(shape[1:], spec))


def _is_batch_of_samples(
    shapes: Mapping[str, Shape], inputs: Sequence[TensorSpec], alone: bool
) -> bool:
    """Whether a feed that would run as it is should still be taken apart."""
    first = inputs[0]
    if not first.shape or len(first.shape) < 2 or not fits(shapes[first.name], first):
        return False
    rows = shapes[first.name][0]
    arrays = [spec for spec in inputs if shapes[spec.name]]
    if any(fixed_size(s, 0) is not None or shapes[s.name][0] != rows for s in arrays):
        return False
    symbol = str(first.shape[0])
    if _BATCH_AXIS.search(symbol):
        return rows > (1 if alone else _SMALL_BATCH)
    return alone and rows > 1 and not _OTHER_AXIS.search(symbol)
