"""Finds the tensors that would overflow or vanish in float16."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.collect import observe
from quantize_cli.calibrate.growth import growing
from quantize_cli.drivers.driver import Driver
from quantize_cli.graph.accelerators import soften_masks
from quantize_cli.graph.edit import Builder, is_op, name_of
from quantize_cli.graph.types import tensor_types
from quantize_cli.numerics.half import MASK, SMALLEST_NORMAL, holds_peak
from quantize_cli.numerics.tensors import Feed

_ROOM = 4  # For samples that calibration did not see. It lets a value that is squared double.
_DIVIDES_BY = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0}
"""Operators for which the smallest values of an input matter as much as the largest."""
_EXACT_ANGLE = 32.0  # Beyond this, float16's steps are over a sixtieth of a radian.


def unsafe_in_float16(source: ir.Model, samples: Sequence[Feed], driver: Driver) -> frozenset[str]:
    """The model reduces each tensor to its extremes itself, so that none is held in memory."""
    model = source.clone()
    soften_masks(model, MASK)
    build, largest, smallest = Builder(model), {}, {}
    for value, kind in tensor_types(model).items():
        if kind == ir.DataType.FLOAT and (node := value.producer()) is not None:
            divides = any(_DIVIDES_BY.get(x.op_type) == index for x, index in value.uses())
            sizes = build.after(node).op("Abs", value)
            largest[name_of(build.op("ReduceMax", sizes, keepdims=0))] = value
            if divides:  # An exact zero is the same in both types.
                others = build.op(
                    "Where", build.op("Equal", sizes, np.float32(0)), np.float32(1), sizes
                )
                smallest[name_of(build.op("ReduceMin", others, keepdims=0))] = value
    peaks = dict.fromkeys(largest, 0.0)
    unsafe: set[ir.Value] = set()

    def keep(_: int, taps: Feed) -> Feed:
        return taps

    run = driver.tapping(source, samples, "looking for overflow")
    for taps in observe(model, [*largest, *smallest], run, keep):
        for name, values in taps.items():
            if name in largest:
                peaks[name] = max(peaks[name], float(np.nan_to_num(values, nan=0).max(initial=0)))
            elif values.min(initial=1) < SMALLEST_NORMAL:
                unsafe.add(smallest[name])
    for name, value in largest.items():
        is_angle = any(is_op(x, "Sin", "Cos") for x in value.consumers())
        if not holds_peak(peaks[name], _ROOM) or (is_angle and peaks[name] > _EXACT_ANGLE):
            unsafe.add(value)
    # However small these are on the samples, a long enough input makes them overflow.
    unsafe.update(largest[name] for name in growing(model, list(largest), samples[0], driver))
    return frozenset(map(name_of, unsafe))
