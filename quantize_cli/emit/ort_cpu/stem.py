"""Brings a convolution of three colours to onnxruntime's fast kernel, with the same outputs.

With so few channels, most of that kernel's time goes into finding each pixel. So where it can, a
stem reads four neighbouring pixels as one of 12 channels, and writes two as one. With the channels
last, both are the same bytes, and the Transposes written here cancel those of the convolutions.
Any other stem gets a fourth channel.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.ort_cpu.integer_conv import (
    CHANNEL_STEP,
    LEAST_OUTPUTS,
    dequantize_of,
    is_dense,
    is_integer,
    longer,
    weight_shape,
)
from quantize_cli.graph.edit import (
    Builder,
    attribute,
    constant,
    input_at,
    is_op,
    remove_unused,
    sole_reader,
)
from quantize_cli.graph.rewrite import constant_operand, nodes_of, operand
from quantize_cli.numerics.tensors import Array
from quantize_cli.numerics.weights import COLOURS, LARGEST_STEM
from quantize_cli.plan.operators import CLAMPS

_READ, _WRITTEN = 4, 2
"""Pixels that become one. A stride of 2 is then a stride of 1."""


def widen_stems(model: ir.Model) -> bool:
    """Returns whether there were any."""
    build, stems = Builder(model), [x for x in nodes_of(model, "Conv") if _is_stem(x)]
    for conv in stems:
        if (width := _joinable_width(conv)) and (quantize := _quantize_after(conv)):
            _join_pixels(build, conv, quantize, width)
        else:
            _add_input_channel(build.before(conv), conv)
    remove_unused(model)
    return bool(stems)


def _is_stem(conv: ir.Node) -> bool:
    if not (is_integer(conv) and is_dense(conv)):
        return False
    outputs, inputs, *kernel = weight_shape(conv)
    fits = outputs >= LEAST_OUTPUTS and outputs % CHANNEL_STEP == 0
    return bool(fits and inputs == COLOURS and np.prod(kernel) <= LARGEST_STEM)


def _joinable_width(conv: ir.Node) -> int | None:
    """The input's, if it is fixed, splits into groups, and is twice the output's."""
    shape = operand(conv, 0).shape or _source(conv).shape
    width = shape[3] if shape and len(shape) == 4 else None
    is_plain = attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not (is_plain and isinstance(width, int) and width % _READ == 0):
        return None
    pads = attribute(conv, "pads", [0] * 4)
    steps = (attribute(conv, name, [1, 1])[1] for name in ("strides", "dilations"))
    halves = weight_shape(conv)[3] - pads[1] - pads[3] in (1, 2)
    return width if halves and tuple(steps) == (_READ // _WRITTEN, 1) else None


def _source(conv: ir.Node) -> ir.Value:
    """What was quantized for it, which has the shape that the Q/DQ nodes may lack."""
    codes = operand(dequantize_of(conv, 0), 0)
    step = codes.producer()
    return operand(step, 0) if step and is_op(step, "QuantizeLinear") else codes


def _quantize_after(node: ir.Node) -> ir.Node | None:
    after = sole_reader(node.outputs[0])
    if after is not None and is_op(after, *CLAMPS):
        return _quantize_after(after)
    return after if is_op(after, "QuantizeLinear") else None


def _join_pixels(build: Builder, conv: ir.Node, quantize: ir.Node, width: int) -> None:
    outputs, (top, left, bottom, _) = weight_shape(conv)[0], attribute(conv, "pads", [0] * 4)
    codes, *parameters = dequantize_of(conv, 0).inputs
    assert codes is not None
    joined = _as_rows_of(build.before(conv), codes, width // _READ, _READ * COLOURS)
    conv.replace_input_with(0, build.op("DequantizeLinear", joined, *parameters))
    weight = dequantize_of(conv, 1)
    weights, before = _joined_weights(constant_operand(weight, 0), left)
    scales = weight.inputs[1:]
    conv.replace_input_with(1, build.op("DequantizeLinear", weights, *map(_twice, scales), axis=0))
    if (bias := input_at(conv, 2)) is not None:
        step = bias.producer()
        parts = [_twice(x) for x in (step.inputs if step else [bias])]
        twice = build.op("DequantizeLinear", *parts, axis=0) if step else build.const(parts[0])
        conv.replace_input_with(2, twice)
    for name in ("kernel_shape", "auto_pad"):
        conv.attributes.pop(name, None)
    conv.attributes.add(ir.AttrInt64s("strides", [attribute(conv, "strides")[0], 1]))
    conv.attributes.add(ir.AttrInt64s("pads", [top, before, bottom, weights.shape[3] - 1 - before]))
    build.after(quantize).intercept(
        quantize.outputs[0], lambda y: _as_rows_of(build, y, width // _READ * _WRITTEN, outputs)
    )
    node: ir.Node | None = quantize
    while node is not None:
        node.outputs[0].shape = None
        node = None if node is conv else operand(node, 0).producer()


def _as_rows_of(build: Builder, codes: ir.Value, pixels: int, channels: int) -> ir.Value:
    last = build.op("Transpose", codes, perm=[0, 2, 3, 1])
    rows = build.op("Reshape", last, np.array([0, 0, pixels, channels]))
    return build.op("Transpose", rows, perm=[0, 3, 1, 2])


def _joined_weights(weights: Array, left: int) -> tuple[Array, int]:
    """With the number of joined pixels that now pad the left side."""
    outputs, _, height, width = weights.shape
    stride, before = _READ // _WRITTEN, -(-left // _READ)
    first = before * _READ - left
    groups = -(-(first + stride * (_WRITTEN - 1) + width) // _READ)
    spread = np.zeros((_WRITTEN, outputs, COLOURS, height, groups * _READ), weights.dtype)
    for pixel in range(_WRITTEN):
        spread[pixel, ..., first + stride * pixel :][..., :width] = weights
    split = spread.reshape(-1, COLOURS, height, groups, _READ).transpose(0, 4, 1, 2, 3)
    return split.reshape(-1, _READ * COLOURS, height, groups), before


def _twice(value: ir.Value | None) -> Array:
    """A constant of each output channel. One for all channels stays."""
    values = constant(value)
    assert values is not None
    return np.tile(values, _WRITTEN) if values.ndim else values


def _add_input_channel(build: Builder, conv: ir.Node) -> None:
    codes, *parameters = dequantize_of(conv, 0).inputs
    ends = np.zeros((2, len(weight_shape(conv))), np.int64)
    ends[1, 1] = 1
    wider = build.op("Pad", codes, ends.ravel())
    conv.replace_input_with(0, build.op("DequantizeLinear", wider, *parameters))
    conv.replace_input_with(1, longer(build, operand(conv, 1), 1, CHANNEL_STEP))
