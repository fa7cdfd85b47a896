"""HardSigmoid and HardSwish in integers, although onnxruntime has a kernel for neither.

A Q that saturates does the clamp, and reading its codes back at another scale does the slope.
That leaves an Add, and for HardSwish a Mul, which do have integer kernels.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import attribute, is_op, sole_reader
from quantize_cli.graph.rewrite import constant_operand, operand

_SWISH_SLOPE, _SWISH_OFFSET = 1 / 6, 0.5
_STEPS = 255


def write_hard_activations(writer: Writer) -> None:
    """Comes after the activations are written."""
    for name, node in writer.nodes.items():
        rewrite = _REWRITES.get(node.op_type) if writer.plan.reads.get((name, 0)) == 8 else None
        quantize = rewrite and sole_reader(node.outputs[0])
        if rewrite and quantize and is_op(quantize, "QuantizeLinear"):
            rewrite(writer.before(node), node, quantize)


def _hard_swish(writer: Writer, node: ir.Node, quantize: ir.Node) -> None:
    x = operand(node, 0)
    shifted = _shifted(writer, x, _SWISH_OFFSET / _SWISH_SLOPE)
    codes = writer.op(
        "QuantizeLinear", shifted, *writer.parameters(1 / _SWISH_SLOPE / _STEPS, 0, 8)
    )
    gate = writer.op("DequantizeLinear", codes, *writer.parameters(1 / _STEPS, 0, 8))
    node.op_type = "Mul"
    node.resize_inputs(2)
    node.replace_input_with(1, gate)


def _hard_sigmoid(writer: Writer, node: ir.Node, quantize: ir.Node) -> None:
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    scale, zero_point = (constant_operand(quantize, index) for index in (1, 2))
    clamps = zero_point == np.iinfo(zero_point.dtype).min and scale * _STEPS < 1.0001
    if clamps and slope > 0:
        _requantize(writer, quantize, _shifted(writer, operand(node, 0), offset / slope), 1 / slope)


def _division(writer: Writer, node: ir.Node, quantize: ir.Node) -> None:
    """The last step of x * Clip(x + 3, 0, 6) / 6, as some exporters spell HardSwish."""
    value = operand(node, 0)
    for op_type in ("DequantizeLinear", "QuantizeLinear"):
        step = value.producer()
        if step is None or not is_op(step, op_type) or sole_reader(value) is None:
            return
        value = operand(step, 0)
    if is_op(value.producer(), "Mul"):
        _requantize(writer, quantize, value, constant_operand(node, 1).item())


def _shifted(writer: Writer, x: ir.Value, offset: float) -> ir.Value:
    return writer.op("Add", x, writer.quantized_constant(np.array(offset, np.float32), 8))


def _requantize(writer: Writer, quantize: ir.Node, x: ir.Value, divisor: float) -> None:
    """Have a Q make the codes of x / divisor from x."""
    quantize.replace_input_with(0, x)
    quantize.replace_input_with(
        1, writer.const(np.float32(constant_operand(quantize, 1) * divisor))
    )


_REWRITES = {"HardSwish": _hard_swish, "HardSigmoid": _hard_sigmoid, "Div": _division}
