"""A convolution of patches that do not overlap, as a dense layer.

An integer Conv must round its output, which in a vision transformer starts the residual stream and
can be half of the model's noise. A dense layer's kernel writes floats.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.ort_cpu.integer_conv import dequantize_of, is_dense, is_integer, weight_shape
from quantize_cli.emit.ort_cpu.matmul_integer import unfoldable_one
from quantize_cli.graph.edit import (
    Builder,
    attribute,
    input_at,
    is_constant,
    name_of,
    remove_unused,
)
from quantize_cli.graph.rewrite import constant_operand, is_shared, nodes_of, operand
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.types import Plan


def multiply_patches(written: ir.Model, original: ir.Model, plan: Plan) -> None:
    build = Builder(written)
    names = {x.name for x in nodes_of(original, "Conv") if _takes_patches(x) and _is_last(x, plan)}
    for conv in [x for x in nodes_of(written, "Conv") if x.name in names and is_integer(x)]:
        (quantize,) = conv.outputs[0].consumers()
        (dequantize,) = quantize.outputs[0].consumers()
        build.replace(dequantize.outputs[0], _as_dense(build.before(conv), conv))
    if names:
        remove_unused(written)


def _is_last(conv: ir.Node, plan: Plan) -> bool:
    """Whether its output is rounded, although no node needs the codes."""
    is_read = any((x.name, index) in plan.reads for x, index in conv.outputs[0].uses())
    return plan.writes.get(name_of(conv.outputs[0])) == 8 and not is_read


def _takes_patches(conv: ir.Node) -> bool:
    weight = operand(conv, 1).const_value
    kernel = list(weight.shape.numpy()[2:]) if weight is not None else []
    is_plain = attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID") and is_dense(conv)
    is_bare = not any(attribute(conv, "pads", [])) and max(attribute(conv, "dilations", [1])) == 1
    tiles = len(kernel) == 2 and min(kernel) > 1 and list(attribute(conv, "strides", [])) == kernel
    bias = input_at(conv, 2)
    is_own = not is_shared(operand(conv, 1)) and (bias is None or is_constant(bias))
    return is_plain and is_bare and tiles and is_own


def _as_dense(build: Builder, conv: ir.Node) -> ir.Value:
    x, weight = dequantize_of(conv, 0), dequantize_of(conv, 1)
    outputs, _, *kernel = weight_shape(conv)
    # In the Conv's own order, for which the pairs of weights are safe.
    matrix = constant_operand(weight, 0).transpose(2, 3, 1, 0).reshape(-1, outputs)
    patches = _patches(build, operand(x, 0), np.array(kernel))
    product = build.node("MatMulInteger", patches, matrix, operand(x, 2), np.int8(0))
    product.name, conv.name = conv.name, product.name
    scales = np.broadcast_to(constant_operand(x, 1) * constant_operand(weight, 1), outputs)
    y = build.op("Cast", product.outputs[0], to=ir.DataType.FLOAT.value)
    y = build.op("Mul", y, build.op("Mul", unfoldable_one(build), scales.copy()))
    if input_at(conv, 2) is not None:
        bias = dequantize_of(conv, 2)
        y = build.op("Add", y, np.float32(constant_operand(bias, 0) * constant_operand(bias, 1)))
    return build.op("Transpose", y, perm=[0, 3, 1, 2])


def _patches(build: Builder, codes: ir.Value, kernel: Array) -> ir.Value:
    """[batch, rows, columns, values]. As in a Conv, what fills no whole patch is left out."""
    planes, kept = np.array([2, 3]), np.array([0, 0])
    counts = build.op("Div", build.op("Gather", build.op("Shape", codes), planes), kernel)
    whole = build.op("Slice", codes, kept, build.op("Mul", counts, kernel), planes)
    sizes = build.op("Concat", kept, counts, kernel, axis=0)
    tiles = build.op("Reshape", whole, build.op("Gather", sizes, np.array([0, 1, 2, 4, 3, 5])))
    by_patch = build.op("Transpose", tiles, perm=[0, 2, 4, 3, 5, 1])
    return build.op("Reshape", by_patch, np.array([0, 0, 0, -1]))
