"""Weights in blocks as onnxruntime's own MatMulNBits, and a table that reads the same bytes."""

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.numerics.packing import BYTE_ZERO
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import RoundedWeight

_INTEGER_COMPUTE = 4  # The `accuracy_level` at which the kernel quantizes its input too.


def write_matmul_nbits(writer: Writer, node: ir.Node, layer: Layer, weight: RoundedWeight) -> None:
    constants = [writer.const(weight.codes), _scales(writer, weight)]
    constants += [] if weight.zero_point is None else [writer.const(weight.zero_point)]
    node.resize_inputs(1 + len(constants))
    for index, value in enumerate(constants, 1):
        node.replace_input_with(index, value)
    node.op_type = "MatMulNBits"
    writer.make_contrib(node)
    settings = {
        "K": layer.weight.inputs,
        "N": len(weight.scale),
        "bits": weight.packed_bits,
        "block_size": weight.block,
        "accuracy_level": _INTEGER_COMPUTE,
    }
    node.attributes.update({name: ir.AttrInt64(name, x) for name, x in settings.items()})


def rows_of_blocks(
    writer: Writer, codes: ir.Value, ids: ir.Value, weight: RoundedWeight
) -> ir.Value:
    """From the gathered blocks of a table, [..., blocks, bytes], to its float rows."""
    scales = writer.op(
        "Unsqueeze", writer.op("Gather", _scales(writer, weight), ids), np.array([-1])
    )
    blocks = writer.op(
        "Mul", writer.op("Sub", writer.to_float(codes), np.float32(BYTE_ZERO)), scales
    )
    width = np.array([weight.scale.shape[1] * weight.block])
    return writer.op("Reshape", blocks, writer.op("Concat", writer.op("Shape", ids), width, axis=0))


def _scales(writer: Writer, weight: RoundedWeight) -> ir.Value:
    """In two bytes each where that is exact. The runtime widens them as it loads the model."""
    with np.errstate(over="ignore"):
        halved = weight.scale.astype(np.float16)
    is_exact = np.array_equal(halved, weight.scale)
    return writer.to_float(writer.const(halved)) if is_exact else writer.const(weight.scale)
