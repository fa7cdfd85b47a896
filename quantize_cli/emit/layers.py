"""Each weighted layer in its precision."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.ort_cpu.experts import write_experts
from quantize_cli.emit.ort_cpu.integer_lstm import write_integer_lstm
from quantize_cli.emit.ort_cpu.matmul_integer import write_matmul_integer
from quantize_cli.emit.ort_cpu.matmul_nbits import rows_of_blocks, stored_codes, write_matmul_nbits
from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import constant, input_at, is_op, made_by, rank
from quantize_cli.graph.rewrite import multiply_result, operand
from quantize_cli.numerics.rotation import ROTATION, RUN
from quantize_cli.numerics.tokens import TokenScale
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import RoundedLayer, RoundedWeight, SecondPart


def write_layers(
    writer: Writer, layers: Mapping[str, Layer], rounded: Mapping[str, RoundedLayer]
) -> None:
    for name, numbers in rounded.items():
        layer, choice, node = layers[name], writer.plan.choices[name], writer.nodes[name]
        if layer.kind == "table":
            if choice.spec.stores_only:
                _add_second_part(writer, node, None if numbers.tie else numbers.second_part)
                _write_table(writer, node, layer, numbers, rounded)
            continue
        _write_bias(writer, layer, numbers)
        if (choice.spec.suits == "dense" or choice.fuse_bias) and is_op(node, "Gemm"):
            _split_gemm(writer, node)
        WRITERS[choice.writer](writer.before(node), node, layer, numbers)


def _write_qdq(writer: Writer, node: ir.Node, layer: Layer, numbers: RoundedLayer) -> None:
    # onnxruntime makes MatMulNBits of these, and fails to load if the weight is in an outer graph.
    local = layer.kind == "dense" and not writer.plan.choices[layer.name].spec.multiplies_bytes
    for weight, codes in zip(layer.weights, numbers.weights, strict=True):
        node.replace_input_with(weight.index, writer.kernel_weight(codes, local))


def _write_blocks(writer: Writer, node: ir.Node, layer: Layer, numbers: RoundedLayer) -> None:
    if numbers.weights[0].packed_bits:
        write_matmul_nbits(writer, node, layer, numbers.weights[0])
        return
    _write_qdq(writer, node, layer, numbers)
    if numbers.weights[0].codes.shape[0] != layer.weight.inputs:  # Its last block was filled up.
        ends = np.array([0]), np.array([layer.weight.inputs])
        node.replace_input_with(1, writer.op("Slice", node.inputs[1], *ends))


def _write_stored(writer: Writer, node: ir.Node, layer: Layer, numbers: RoundedLayer) -> None:
    for weight, codes in zip(layer.weights, numbers.weights, strict=True):
        node.replace_input_with(weight.index, writer.stored_weight(codes))


def _write_per_token(writer: Writer, node: ir.Node, layer: Layer, numbers: RoundedLayer) -> None:
    """x @ W is (x / m) @ W * m, and x / m has a known range, so the kernel stays the static one."""
    _write_qdq(writer, node, layer, numbers)
    x = operand(node, 0)
    if writer.plan.choices[layer.name].spec.rotates:
        x = writer.shared((x, ROTATION.shape), partial(_rotated, writer, x, layer, numbers))
    form = numbers.token_scale or (TokenScale(False, low=0) if _is_positive(x) else TokenScale())
    scaled, sizes = writer.shared((x, form), lambda: _by_token(writer, x, form))
    node.replace_input_with(0, scaled)
    writer.after(node).intercept(node.outputs[0], lambda y: writer.op("Mul", y, sizes))


def _rotated(writer: Writer, x: ir.Value, layer: Layer, numbers: RoundedLayer) -> ir.Value:
    if numbers.unsmoothed is not None:
        smoothing = made_by(x, "Mul")  # A block of the model may begin after it.
        x = operand(smoothing, 0) if smoothing else writer.op("Mul", x, numbers.unsmoothed)
    width, runs = [layer.weight.inputs], [layer.weight.inputs // RUN, RUN]
    if axes := rank(x):  # On one token, each node counts.
        apart, whole = (writer.const(np.array([0] * (axes - 1) + last)) for last in (runs, width))
    else:
        whole = writer.op("Shape", x)
        leading = writer.op("Slice", whole, np.array([0]), np.array([-1]))
        apart = writer.op("Concat", leading, np.array(runs), axis=0)
    turned = writer.op("MatMul", writer.op("Reshape", x, apart), ROTATION)
    return writer.op("Reshape", turned, whole)


def _is_positive(x: ir.Value) -> bool:
    """Whether the graph alone shows that it is never negative."""
    node, values = x.producer(), constant(x)
    if node is not None and is_op(node, "Mul"):
        return all(_is_positive(operand(node, index)) for index in (0, 1))
    return is_op(node, "Relu", "Abs", "Sigmoid") if values is None else bool(values.min() >= 0)


def _by_token(writer: Writer, x: ir.Value, form: TokenScale) -> tuple[ir.Value, ir.Value]:
    peaks = writer.reduce("ReduceMax", writer.op("Abs", x) if form.magnitude else x, -1)
    # A row of zeros needs no floor: whatever codes it gets, its size of 0 multiplies them.
    sizes = (
        peaks
        if form.magnitude and writer.target.provider is None
        else writer.op("Max", peaks, np.float32(form.floor))
    )
    parameters = writer.ranges.grid(8).fit(form.low, 1)
    scaled = writer.op("Mul", x, writer.op("Reciprocal", sizes))  # A Div takes half as long again.
    return writer.round_trip(scaled, *parameters, 8), sizes


WRITERS: Mapping[str, Callable[[Writer, ir.Node, Layer, RoundedLayer], None]] = {
    "qdq": _write_qdq,
    "blocks": _write_blocks,
    "stored": _write_stored,
    "per-token": _write_per_token,
    "matmul-integer": write_matmul_integer,
    "lstm": write_integer_lstm,
    "experts": write_experts,
}


def _write_bias(writer: Writer, layer: Layer, numbers: RoundedLayer) -> None:
    if numbers.bias is None:
        return
    name, index = (layer.name, 2) if layer.bias is None else (layer.bias.node, layer.bias.index)
    node, choice = writer.nodes[name], writer.plan.choices[layer.name]
    bits = choice.spec.static_bits
    writer.before(node)
    if (name, index) in writer.plan.reads:
        bias = writer.quantized_constant(numbers.bias, writer.plan.reads[name, index])
    elif bits and writer.target.integer_bias and not (choice.fuse_bias or writer.simulates):
        # After a MatMul too: with a float bias the runtime may make the two a float Gemm.
        input_scale, _ = writer.ranges.parameters(layer.input, bits)
        bias = writer.integer_bias(numbers.bias, input_scale, numbers.weights[0].scale)
    else:
        bias = writer.const(numbers.bias.astype(np.float32))
    node.resize_inputs(max(index + 1, len(node.inputs)))
    node.replace_input_with(index, bias)


def _split_gemm(writer: Writer, node: ir.Node) -> None:
    """Into a MatMul, whose weight the caller replaces, and an Add."""
    bias = input_at(node, 2)
    node.op_type = "MatMul"
    node.attributes.clear()
    node.resize_inputs(2)
    if bias is not None:
        writer.after(node).intercept(node.outputs[0], lambda y: writer.op("Add", y, bias))


def _add_second_part(writer: Writer, node: ir.Node, part: SecondPart | None) -> None:
    if part is not None:
        places = writer.before(node).op("Gather", part.places, node.inputs[1])
        rows = writer.op("Gather", writer.stored_weight(part.rows), places)
        writer.after(node).intercept(node.outputs[0], lambda y: writer.op("Add", y, rows))


def _write_table(
    writer: Writer,
    node: ir.Node,
    layer: Layer,
    numbers: RoundedLayer,
    rounded: Mapping[str, RoundedLayer],
) -> None:
    """Gather the integers and then scale them, so that no run touches the whole table."""
    tie = numbers.tie
    weight = (numbers if tie is None else rounded[tie.layer]).weights[0]
    is_half = weight.codes.dtype == ir.DataType.FLOAT16
    whole = writer.before(node).target.only_dequantizes and not is_half
    width = math.prod(weight.codes.shape.numpy()[1:])
    table = writer.stored_weight(weight) if whole else stored_codes(writer, weight, width)
    node.replace_input_with(0, table if weight.axis == 0 else writer.op("Transpose", table))
    factors = None if tie is None else tie.factors
    if whole:  # The runtime's compiler is left to turn the two around.
        if factors is not None:
            multiply_result(writer, node, factors)
        return
    ids = operand(node, 1)
    scales = None if weight.block or is_half else _row_scales(writer, weight, ids, tie is not None)

    def dequantize(codes: ir.Value) -> ir.Value:
        if is_half:
            rows = writer.to_float(codes)
        elif scales is None:
            rows = rows_of_blocks(writer, codes, ids, weight, layer.weight.shape[1:])
        else:
            rows = writer.op("Mul", writer.to_float(codes), scales)
        return rows if factors is None else writer.op("Mul", rows, factors)

    gathered = node.outputs[0]
    writer.after(node).intercept(gathered, dequantize)
    gathered.type = ir.TensorType(weight.codes.dtype)
    if weight.block:
        gathered.shape = None


def _row_scales(writer: Writer, weight: RoundedWeight, ids: ir.Value, is_tied: bool) -> ir.Value:
    if is_tied:  # In the layer's own shape, so that they too are stored once.
        return writer.op("Gather", writer.op("Unsqueeze", weight.scale, np.array([-1])), ids)
    return writer.op("Gather", weight.scale.reshape(-1, *[1] * (len(weight.codes.shape) - 1)), ids)
