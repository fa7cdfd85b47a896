"""Checks on a quantized weight as its layer's kernel sees it."""

import numpy as np
import onnx_ir as ir

from quantize_cli.audit.layers import StoredLayer
from quantize_cli.audit.view import DQ, Q, array_of, scale_count
from quantize_cli.graph.edit import attribute, input_at
from quantize_cli.numerics.affine import Grid, quantize
from quantize_cli.numerics.tensors import Array
from quantize_cli.numerics.weights import PAIR_LIMIT

_EIGHT_BITS = (ir.DataType.UINT8, ir.DataType.INT8)


def may_saturate(layer: StoredLayer, *, restart_pairs: bool = False) -> bool:
    """Whether some input overflows the layer's integer kernel on x86 without VNNI.

    onnxruntime pairs neighbours along a whole channel; OpenVINO restarts at each kernel position.
    """
    if layer.weight_type != ir.DataType.INT8 or layer.activation_type not in _EIGHT_BITS:
        return False
    if layer.step("Cast") or (codes := _codes(layer)) is None:
        return False
    rows = _reduction_last(layer, codes, restart_pairs)
    if rows is None or rows.size == 0 or rows.shape[-1] < 2:
        return False
    sums = np.add(rows[..., :-1:2], rows[..., 1::2], dtype=np.int16)
    return bool(np.abs(sums).max() > PAIR_LIMIT)


def _reduction_last(layer: StoredLayer, codes: Array, restart_pairs: bool) -> Array | None:
    """The weight with the axis that the kernel sums over last; None where it adds no pairs."""
    if layer.kind == "conv":
        if codes.shape[:2] == (attribute(layer.node, "group", 1), 1):
            return None
        positions = np.moveaxis(codes, 1, -1)
        return positions if restart_pairs else positions.reshape(len(codes), -1)
    if layer.kind == "dense" or layer.node.op_type == "DynamicQuantizeLSTM":
        return codes if codes.ndim < 2 or _outputs_come_first(layer) else codes.swapaxes(-1, -2)
    return None


def _outputs_come_first(layer: StoredLayer) -> bool:
    """Whether a product's weight is laid out as (outputs, inputs)."""
    if layer.weight_on_left:
        return not attribute(layer.node, "transA", 0)
    return bool(attribute(layer.node, "transB", 0))


def _codes(layer: StoredLayer) -> Array | None:
    """The weight's integers in the layer's own layout; None behind a step that is not followed."""
    values = layer.stored.numpy()
    for step in layer.steps:
        operand = array_of(input_at(step, 1))
        try:
            if step.op_type == "Transpose":
                values = values.transpose(attribute(step, "perm"))
            elif step.op_type == "Reshape" and operand is not None:
                values = values.reshape([n or values.shape[i] for i, n in enumerate(operand)])
            elif step.op_type == Q and operand is not None:
                values = _quantized(values, operand, step)
            elif step.op_type not in (DQ, "Identity"):
                return None
        except (ValueError, IndexError):  # Blocks, or shapes that do not fit.
            return None
    return values


def _quantized(values: Array, scale: Array, node: ir.Node) -> Array:
    shape = [1] * values.ndim
    if scale.size > 1:
        shape[attribute(node, "axis", 1)] = -1
    zero_point = array_of(input_at(node, 2))
    offset = 0 if zero_point is None else zero_point.reshape(shape)
    return quantize(values, scale.reshape(shape), offset, Grid(symmetric=True)).astype(np.int8)


def has_wrong_axis(layer: StoredLayer) -> bool:
    """Whether the weight's scales run along anything but the layer's output channels."""
    dequantize = layer.step(DQ)
    if dequantize is None or layer.kind in ("table", "recurrent", "einsum"):
        return False
    if scale_count(input_at(dequantize, 1)) == 1 or attribute(dequantize, "block_size"):
        return False
    if any(step.op_type not in (Q, DQ, "Identity", "Transpose") for step in layer.steps):
        return False
    rank = max(len(layer.stored.shape), 1)
    axis = attribute(dequantize, "axis", 1) % rank
    for step in layer.steps[layer.steps.index(dequantize) :]:
        if step.op_type == "Transpose":
            axis = list(attribute(step, "perm") or reversed(range(rank))).index(axis)
    if layer.kind == "dense":
        return bool(axis != rank - 1 - _outputs_come_first(layer))
    return bool(axis != (layer.kind == "transposed conv"))
