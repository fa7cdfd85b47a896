"""Weights in blocks as onnxruntime's own MatMulNBits, and a table that reads the same bytes."""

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
    constants = [stored_codes(writer, weight, layer.weight.inputs), _scales(writer, weight)]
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


def _bytes_again(writer: Writer, pairs: ir.Value, leading: ir.Value, block: int) -> ir.Value:
    """From gathered rows of nibbles, two in each value, to [..., blocks, bytes]."""
    column = writer.op("Unsqueeze", pairs, np.array([-1]))
    second = writer.op("Floor", writer.op("Mul", column, np.float32(1 / 16)))
    first = writer.op("Sub", column, writer.op("Mul", second, np.float32(16)))
    shape = writer.op("Concat", leading, np.array([2, -1, block]), axis=0)
    halves = writer.op("Reshape", writer.op("Concat", first, second, axis=-1), shape)
    weighed = writer.op("Mul", halves, np.array([16, 1], np.float32).reshape(2, 1, 1))
    return writer.reduce("ReduceSum", weighed, -3, keepdims=0)


def rows_of_blocks(
    writer: Writer, codes: ir.Value, ids: ir.Value, weight: RoundedWeight
) -> ir.Value:
    """From the gathered blocks of a table, [..., blocks, bytes], to its float rows."""
    scales = writer.op(
        "Unsqueeze", writer.op("Gather", _scales(writer, weight), ids), np.array([-1])
    )
    values, leading = writer.to_float(codes), writer.op("Shape", ids)
    if weight.byte_zero == NIBBLES_ZERO:
        values = _bytes_again(writer, values, leading, weight.block)
    blocks = writer.op("Mul", writer.op("Sub", values, np.float32(weight.byte_zero)), scales)
    width = np.array([weight.scale.shape[1] * weight.block])
    return writer.op("Reshape", blocks, writer.op("Concat", leading, width, axis=0))


def _scales(writer: Writer, weight: RoundedWeight) -> ir.Value:
    """In two bytes each where that is exact. The runtime widens them as it loads the model."""
    with np.errstate(over="ignore"):
        halved = weight.scale.astype(np.float16)
    is_exact = np.array_equal(halved, weight.scale)
    return writer.to_float(writer.const(halved)) if is_exact else writer.const(weight.scale)
