"""A model whose 16-bit layers compute what Qualcomm's HTP does, as measured in its simulator.

The device sums the products of the raw codes exactly, and drops the sum's low byte. It adds the
bias and both zero points, which have lost their low bytes too, and multiplies by a factor with
float16's 11 bits. Since the output's zero point is inside that product, each channel gets an
offset of up to 1/2048 of the zero point, as well as a wrong gain.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_op
from quantize_cli.graph.rewrite import nodes_of, operand
from quantize_cli.numerics.tensors import Array

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_BYTE, _FACTOR_BITS = 256, 11
_EXACT_DEPTHWISE = {(1, 1), (2, 2), (3, 2), (5, 2), (7, 2)}
"""The sides and strides at which a depthwise Conv has a kernel of its own, which drops nothing."""


class _Scaling(NamedTuple):
    scale: Array
    zero: Array


def with_htp_sums(model: ir.Model) -> ir.Model:
    """A layer is left exact unless its input's DQ and its output's Q are both in the graph."""
    if not any(map(_ends_of, nodes_of(model, *_LAYERS))):
        return model
    coarse = model.clone()
    build = Builder(coarse)
    for layer in nodes_of(coarse, *_LAYERS):
        if ends := _ends_of(layer):
            _coarsen(build.after(layer), layer, *ends)
    return coarse


def _ends_of(layer: ir.Node) -> tuple[_Scaling, _Scaling] | None:
    """The grids of its input and output, if both have 16 bits."""
    readers = layer.outputs[0].consumers()
    if len(readers) == 1 and is_op(readers[0], "Relu", "Clip"):
        readers = readers[0].outputs[0].consumers()
    x = _grid(operand(layer, 0).producer(), "DequantizeLinear")
    y = _grid(readers[0], "QuantizeLinear") if readers else None
    if x and y and all(z.zero.dtype == np.uint16 and z.zero.size == 1 for z in (x, y)):
        return x, y
    return None


def _grid(node: ir.Node | None, op_type: str) -> _Scaling | None:
    if node is None or node.op_type != op_type or attribute(node, "block_size"):
        return None
    scale, zero = constant(node.inputs[1]), constant(input_at(node, 2))
    if scale is None:
        return None
    return _Scaling(scale.astype(np.float64).ravel(), np.zeros(1) if zero is None else zero.ravel())


def _stored(value: ir.Value | None) -> tuple[Array, _Scaling] | None:
    """The codes of a quantized constant, and their grid."""
    node = None if value is None else value.producer()
    grid = _grid(node, "DequantizeLinear")
    codes = constant(node.inputs[0]) if node and grid else None
    return None if grid is None or codes is None else (codes, grid)


def _coarsen(build: Builder, layer: ir.Node, x: _Scaling, y: _Scaling) -> None:
    weight, bias = _stored(layer.inputs[1]), _stored(input_at(layer, 2))
    if weight is None or weight[0].itemsize != 1 or _is_exact(layer, weight[0].shape):
        return
    (codes, grid), rows = weight, _by_channel(layer, weight[0])
    if rows is None or grid.scale.size not in (1, len(rows)) or not grid.scale.all():
        return
    unit = x.scale * grid.scale  # What a 1 in the sum stands for.
    summed = rows.sum(1, dtype=np.int64) - grid.zero.astype(np.int64) * rows.shape[1]
    lift = summed * x.zero.astype(np.int64)  # What the input's zero point adds to the sum.
    added = np.zeros(1) if bias is None else np.rint(bias[0].ravel() * bias[1].scale / unit)
    if added.size not in (1, len(rows)):
        return
    factor = unit / y.scale
    offset = np.floor(0.5 - lift / _BYTE) + np.floor(np.rint(added + y.zero / factor) / _BYTE)
    offset[np.abs(offset) >= 2**31] = 0  # It overflows, and the channel sticks at an end.
    # Whole bytes pass the Floor by, so that float32 need hold no large sum before it.
    whole, rest = np.divmod(lift - added, _BYTE)
    step = _BYTE * _shortened(factor) * y.scale
    start = (whole + offset) * step - y.zero * y.scale
    terms = 1 / (_BYTE * unit), (rest + 0.5) / _BYTE, step, start
    shape = (-1, *[1] * (codes.ndim - 2))
    gain, shift, regain, unshift = (z.astype(np.float32).reshape(shape) for z in terms)

    def coarse(exact: ir.Value) -> ir.Value:
        kept = build.op("Floor", build.op("Add", build.op("Mul", exact, gain), shift))
        return build.op("Add", build.op("Mul", kept, regain), unshift)

    build.intercept(layer.outputs[0], coarse)


def _is_exact(layer: ir.Node, shape: tuple[int, ...]) -> bool:
    if not is_op(layer, "Conv") or shape[:2] != (attribute(layer, "group", 1), 1):
        return False
    kinds = set(zip(shape[2:], attribute(layer, "strides", [1] * len(shape)), strict=False))
    return len(kinds) == 1 and kinds <= _EXACT_DEPTHWISE


def _by_channel(layer: ir.Node, codes: Array) -> Array | None:
    """A row of weights for each output channel."""
    if is_op(layer, "ConvTranspose"):
        groups = attribute(layer, "group", 1)
        grouped = codes.reshape(groups, len(codes) // groups, codes.shape[1], -1)
        return grouped.swapaxes(1, 2).reshape(groups * codes.shape[1], -1)
    if is_op(layer, "Conv") or attribute(layer, "transB"):
        return codes.reshape(len(codes), -1)
    return codes.T if codes.ndim == 2 else None


def _shortened(factor: Array) -> Array:
    fraction, exponent = np.frexp(factor)
    return np.asarray(np.ldexp(np.rint(fraction * 2**_FACTOR_BITS), exponent - _FACTOR_BITS))
