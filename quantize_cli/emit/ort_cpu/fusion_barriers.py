"""Copies that keep onnxruntime from running a layer in another precision than was planned.

A Sum of one input is a copy that none of its graph rewrites looks through.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import constant, input_at, is_op, rank, sole_reader
from quantize_cli.plan.operators import CLAMPS, UNKNOWN, UNWEIGHTED
from quantize_cli.plan.placement import clamp_bounds, row_of


def add_fusion_barriers(writer: Writer) -> None:
    units = {name for name, _ in writer.plan.reads}
    for name, node in writer.nodes.items():
        choice = writer.plan.choices.get(name)
        if choice is not None and choice.spec.is_integer:
            if choice.spec.static_bits == 8 and is_op(node, "Gemm", "MatMul"):
                _guard_output(writer, node)
        elif name not in units and _would_be_fused(node):
            node.replace_input_with(0, writer.before(node).op("Sum", node.inputs[0]))


def _guard_output(writer: Writer, layer: ir.Node) -> None:
    """A dense layer is fused only if its output goes to one Q alone, or to no Q, Add or clamp."""
    last, after = layer, _next_computation(layer)
    if after is not None and is_op(layer, "MatMul") and is_op(after, "Add"):
        if any(x is not None and _is_int32(x) for x in after.inputs):
            last, after = after, _next_computation(after)
        elif any(x is not None and (rank(x) or 0) <= 2 for x in after.inputs):
            _copy_output(writer, layer)
            return
    if after is None:
        spoilt = _reaches_quantize(last.outputs[0])
    else:
        direct = after is sole_reader(last.outputs[0])
        spoilt = clamp_bounds(after) is not None and not (direct and _is_absorbed(after))
    if spoilt:
        _copy_output(writer, last)


def _is_absorbed(clamp: ir.Node) -> bool:
    after = sole_reader(clamp.outputs[0])
    quantized = after is not None and is_op(clamp, "Relu") and is_op(after, "QuantizeLinear")
    zero = constant(input_at(after, 2)) if after is not None and quantized else None
    return zero is not None and bool(zero == np.iinfo(zero.dtype).min)


def _reaches_quantize(value: ir.Value) -> bool:
    return any(
        is_op(node, "QuantizeLinear") or (row_of(node).moves and _reaches_quantize(node.outputs[0]))
        for node in value.consumers()
    )


def _is_int32(dequantized: ir.Value) -> bool:
    node = dequantized.producer()
    codes = node.inputs[0] if node is not None and is_op(node, "DequantizeLinear") else None
    return codes is not None and codes.dtype == ir.DataType.INT32


def _copy_output(writer: Writer, node: ir.Node) -> None:
    writer.after(node).intercept(node.outputs[0], lambda y: writer.op("Sum", y))


def _next_computation(node: ir.Node) -> ir.Node | None:
    after = sole_reader(node.outputs[0])
    return _next_computation(after) if after is not None and row_of(after).moves else after


def _would_be_fused(node: ir.Node) -> bool:
    """A float node between a DQ and a Q runs on integers, its weights quantized per tensor."""
    row = UNWEIGHTED.get(node.op_type, UNKNOWN)
    fusable = row.fuses and not row.moves and node.op_type not in CLAMPS
    if not (fusable or is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul", "Softmax")):
        return False
    return _follows_dequantize(node) and _precedes_quantize(node)


def _follows_dequantize(node: ir.Node) -> bool:
    before = node.inputs[0].producer() if node.inputs[0] else None
    if before is not None and row_of(before).moves:
        return _follows_dequantize(before)
    return is_op(before, "DequantizeLinear")


def _precedes_quantize(node: ir.Node) -> bool:
    after = _next_computation(node)
    if after is not None and (
        clamp_bounds(after) or (is_op(node, "MatMul") and is_op(after, "Add"))
    ):
        return _precedes_quantize(after)
    return is_op(after, "QuantizeLinear")
