"""A dense layer in the form that onnxruntime fuses, with its bias, into one kernel."""

from functools import partial

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import Builder
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import RoundedLayer


def write_matmul_integer(
    writer: Writer, node: ir.Node, layer: Layer, numbers: RoundedLayer
) -> None:
    x, weight = operand(node, 0), numbers.weights[0]
    scale, zero_point = writer.parameters(*writer.ranges.parameters(layer.input, 8), 8)
    one = writer.shared("one", partial(unfoldable_one, writer))
    scales = writer.op("Mul", one, scale * weight.scale)
    matrix = writer.const(weight.codes if weight.axis == 1 else weight.codes.numpy().T)
    node.op_type = "MatMulInteger"
    node.resize_inputs(4)
    for index, value in enumerate((x, matrix, writer.const(zero_point), writer.const(np.int8(0)))):
        node.replace_input_with(index, value)
    product = node.outputs[0]
    writer.after(node).intercept(product, lambda y: writer.op("Mul", writer.to_float(y), scales))
    product.type = ir.TensorType(ir.DataType.INT32)


def unfoldable_one(build: Builder) -> ir.Value:
    """The fusion looks for a product of two scales, which as two constants would be folded away.

    Without the Abs, the runtime would run a copy of the DequantizeLinear for each layer.
    """
    return build.op("Abs", build.op("DequantizeLinear", np.uint8(1), np.float32(1)))
