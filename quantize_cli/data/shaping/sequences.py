"""The sample of a stream: each input's values at every step, with time as an added first axis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantize_cli.data.formats.npy import StoredArray
from quantize_cli.data.shaping.conform import conform, fits, show_inputs, show_shape
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec


def sequence(
    arrays: Mapping[str, Array | StoredArray], inputs: Sequence[TensorSpec], where: str
) -> Feed:
    """An array with no time axis, such as a sample rate, is used at every step."""
    timed, constant = dict[str, Array](), dict[str, Array]()
    for spec in inputs:
        values = arrays[spec.name][...]
        if (steps := _with_time(values, spec)) is not None:
            timed[spec.name] = steps
        elif fits(values.shape, spec):
            constant[spec.name] = values
        else:
            raise InputError(
                f"{where}: shape {show_shape(values.shape)} is not a sequence for input "
                f"{show_inputs([spec])}. Stack its steps along an added first axis."
            )
    lengths = {name: len(values) for name, values in timed.items()}
    length = max(lengths.values(), default=0)
    if not length or not set(lengths.values()) <= {1, length}:
        listed = ", ".join(f"{name} has {count}" for name, count in lengths.items())
        raise InputError(
            f"{where}: a stream needs the same number of steps for each input, along an added "
            f"first axis, but {listed or 'no array has such an axis'}."
        )
    whole = {name: np.broadcast_to(x, (length, *x.shape[1:])) for name, x in timed.items()}
    whole |= {name: np.broadcast_to(x, (length, *x.shape)) for name, x in constant.items()}
    return conform(whole, [replace(spec, shape=None) for spec in inputs], where)


def _with_time(values: Array, spec: TensorSpec) -> Array | None:
    """A step may lack the input's leading axes of size 1."""
    missing = len(spec.shape) + 1 - values.ndim if spec.shape is not None else 0
    if values.ndim == 0 or missing < 0:
        return None
    steps = values.reshape(len(values), *[1] * missing, *values.shape[1:])
    return steps if fits(steps.shape[1:], spec) else None
