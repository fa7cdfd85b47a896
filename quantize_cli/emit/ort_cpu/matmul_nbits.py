"""Weights in blocks as onnxruntime's own MatMulNBits, and a table that reads the same bytes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.rewrite import operand
from quantize_cli.graph.store import stash
from quantize_cli.numerics.packing import NIBBLES_ZERO, as_nibbles
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import RoundedWeight

_INTEGER_COMPUTE = 4  # The `accuracy_level` at which the kernel quantizes its input too.


def write_matmul_nbits(writer: Writer, node: ir.Node, layer: Layer, weight: RoundedWeight) -> None:
    constants = [stored_codes(writer, weight, layer.weight.inputs), block_scales(writer, weight)]
    inputs, bits = layer.weight.inputs, weight.packed_bits
    if weight.byte_zero == NIBBLES_ZERO:
        # x (16 high + low) = 16 x high + x low, so the input goes in twice.
        x, filled = operand(node, 0), weight.scale.shape[1] * weight.block
        node.replace_input_with(
            0, writer.shared((x, filled), lambda: _twice(writer, x, inputs, filled))
        )
        larger = writer.op("Mul", constants[1], np.float32(16))
        constants[1], inputs, bits = (
            writer.op("Concat", larger, constants[1], axis=1),
            2 * filled,
            4,
        )
    if weight.zero_point is not None:
        # onnxruntime 1.21 misreads the zero points of a branch, if they lie in the outer graph.
        const = writer.local_const if writer.target.for_transformers_js else writer.const
        constants.append(const(ir.Tensor(weight.zero_point)))
    node.resize_inputs(1 + len(constants))
    for index, value in enumerate(constants, 1):
        node.replace_input_with(index, value)
    node.op_type = "MatMulNBits"
    writer.make_contrib(node)
    settings = {
        "K": inputs,
        "N": len(weight.scale),
        "bits": bits,
        "block_size": weight.block,
    }
    # On float16, onnxruntime 1.21 gives NaN at that level.
    if not (writer.ranges.format.half and writer.target.for_transformers_js):
        settings["accuracy_level"] = _INTEGER_COMPUTE
    node.attributes.update({name: ir.AttrInt64(name, x) for name, x in settings.items()})


def stored_codes(writer: Writer, weight: RoundedWeight, inputs: int) -> ir.Value:
    """For a kernel that takes only 4 bits, each row holds its bytes' high halves, then the low."""
    if weight.byte_zero != NIBBLES_ZERO:
        return writer.const(weight.codes)
    return writer.const(stash(as_nibbles(weight.codes.numpy(), inputs)))


def _twice(writer: Writer, x: ir.Value, inputs: int, filled: int) -> ir.Value:
    whole = x if filled == inputs else writer.op("Gather", x, np.arange(filled) % inputs, axis=-1)
    return writer.op("Concat", whole, whole, axis=-1)


def _nibbles(writer: Writer, pairs: ir.Value) -> ir.Value:
    """From bytes, as floats, to their two halves along a new last axis."""
    column = writer.op("Unsqueeze", pairs, np.array([-1]))
    second = writer.op("Floor", writer.op("Mul", column, np.float32(1 / 16)))
    first = writer.op("Sub", column, writer.op("Mul", second, np.float32(16)))
    return writer.op("Concat", first, second, axis=-1)


def rows_of_blocks(
    writer: Writer, codes: ir.Value, ids: ir.Value, weight: RoundedWeight, row: Sequence[int]
) -> ir.Value:
    """From the gathered blocks of a table, [..., blocks, bytes], to its float rows."""
    scales = writer.op(
        "Unsqueeze", writer.op("Gather", block_scales(writer, weight), ids), np.array([-1])
    )
    values, leading = writer.to_float(codes), writer.op("Shape", ids)
    zeros: ir.Value | np.generic = np.float32(weight.byte_zero)

    def shaped(x: ir.Value, *last: int) -> ir.Value:
        return writer.op("Reshape", x, writer.op("Concat", leading, np.array(last), axis=0))

    blocks = weight.scale.shape[1]
    if weight.zero_point is not None:
        pairs = writer.to_float(writer.op("Gather", writer.const(weight.zero_point), ids))
        zeros = shaped(_nibbles(writer, pairs), blocks + blocks % 2, 1)
        zeros = writer.op("Slice", zeros, np.array([0]), np.array([blocks]), np.array([-2]))
        values = shaped(_nibbles(writer, values), blocks, weight.block)
    elif weight.byte_zero == NIBBLES_ZERO:
        halves = shaped(_nibbles(writer, values), 2, blocks, weight.block)
        weighed = writer.op("Mul", halves, np.array([16, 1], np.float32).reshape(2, 1, 1))
        values = writer.reduce("ReduceSum", weighed, -3, keepdims=0)
    return shaped(writer.op("Mul", writer.op("Sub", values, zeros), scales), *row)


def block_scales(writer: Writer, weight: RoundedWeight) -> ir.Value:
    """In two bytes each where that is exact. The runtime widens them as it loads the model."""
    with np.errstate(over="ignore"):
        halved = weight.scale.astype(np.float16)
    is_exact = np.array_equal(halved, weight.scale)
    return writer.to_float(writer.const(halved)) if is_exact else writer.const(weight.scale)
