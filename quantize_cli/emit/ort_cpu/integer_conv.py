"""The parts of a written Conv that onnxruntime runs on uint8 codes and int8 weights."""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_op
from quantize_cli.graph.rewrite import operand

CHANNEL_STEP, LEAST_OUTPUTS = 4, 16
"""The fast dense kernel needs a multiple of the first in and out, and at least the second out."""


def is_integer(conv: ir.Node) -> bool:
    steps = [operand(conv, index).producer() for index in (0, 1)]
    if not all(is_op(step, "DequantizeLinear") for step in steps):
        return False
    zero_point = input_at(dequantize_of(conv, 0), 2)
    has_bytes = zero_point is not None and zero_point.dtype == ir.DataType.UINT8
    return has_bytes and _codes(conv).dtype == ir.DataType.INT8 and _codes(conv).is_initializer()


def _codes(conv: ir.Node) -> ir.Value:
    return operand(dequantize_of(conv, 1), 0)


def dequantize_of(conv: ir.Node, index: int) -> ir.Node:
    step = operand(conv, index).producer()
    assert step is not None
    return step


def weight_shape(conv: ir.Node) -> tuple[int, ...]:
    tensor = _codes(conv).const_value
    assert tensor is not None
    return tuple(tensor.shape.numpy())


def is_dense(conv: ir.Node) -> bool:
    return bool(attribute(conv, "group", 1) == 1)


def longer(build: Builder, value: ir.Value, axis: int, size: int) -> ir.Value:
    """A weight or a bias, with zeros added along an axis."""
    step = value.producer()
    stored, *parameters = (constant(x) for x in (step.inputs if step else [value]))
    assert stored is not None
    ends = [(0, (size - length) * (place == axis)) for place, length in enumerate(stored.shape)]
    if step is None:
        return build.const(np.pad(stored, ends))
    more = (np.pad(x, ends[:1], "edge") if x is not None and x.ndim else x for x in parameters)
    return build.op("DequantizeLinear", np.pad(stored, ends), *more, axis=0)
