"""A model that rounds the inputs of its weight-only layers, as OpenVINO does unasked with VNNI.

It gives each 32 values of such an input a scale and 8 bits, so that it can multiply integers.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, is_constant, is_op
from quantize_cli.graph.rewrite import operand
from quantize_cli.graph.rounded import with_float16_rounding

_BLOCK, _LARGEST_CODE = 32, np.float32(127)


def with_blockwise_inputs(model: ir.Model) -> ir.Model:
    rounded = with_float16_rounding(model).clone()
    build = Builder(rounded)
    for node in list(rounded.graph.all_nodes()):
        if is_op(node, "MatMul", "Gemm") and _is_weight_only(node):
            node.replace_input_with(0, _by_block(build.before(node), operand(node, 0)))
    return rounded


def _is_weight_only(layer: ir.Node) -> bool:
    if is_op(operand(layer, 0).producer(), "DequantizeLinear"):
        return False
    weight = operand(layer, 1)
    while (step := weight.producer()) and is_op(step, "Cast", "Mul", "DequantizeLinear", "Slice"):
        weight = operand(step, 0)
    return is_constant(weight) and weight.dtype is not None and weight.dtype.is_integer()


def _by_block(build: Builder, x: ir.Value) -> ir.Value:
    last, start = np.array([-1]), np.array([0])
    shape = build.op("Shape", x)
    width = build.op("Gather", shape, last)
    rows = build.op("Reshape", x, build.op("Concat", last, width, axis=0))
    missing = build.op("Mod", build.op("Neg", width), np.array([_BLOCK]))
    padded = build.op("Pad", rows, build.op("Concat", np.zeros(3, np.int64), missing, axis=0))
    blocks = build.op("Reshape", padded, np.array([0, -1, _BLOCK]))
    peaks = build.op(
        "Max", build.reduce("ReduceMax", build.op("Abs", blocks), -1), np.float32(1e-30)
    )
    steps = build.op("Div", peaks, _LARGEST_CODE)
    values = build.op("Mul", build.op("Round", build.op("Div", blocks, steps)), steps)
    values = build.op("Slice", build.op("Flatten", values), start, width, last)
    return build.op("Reshape", values, shape)
