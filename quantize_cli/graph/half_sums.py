"""The error of sums that are kept in float16, as onnxruntime's ARM and WebGPU kernels do.

A product starts from the bias and rounds after every term. That would be far too slow in a graph,
so the sum is made in a few parts. Each gets the rounding error of one running sum inside it, times
the root of its number of terms. That error has the real one's size, not its value, and
depends on nothing but the layer's input. A term of zero rounds nothing, and is not counted.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, input_at, is_constant, is_op, rank
from quantize_cli.graph.rewrite import become_identity, operand
from quantize_cli.graph.rounded import round_trip, with_float16_rounding

_OLDEST_OPSET = 11  # Older operators cannot say what is written here.
_HALF_ARITHMETIC = 14  # The opset from which Add, Sub, Mul and Div have float16 kernels.
_WITHOUT_KERNEL = ("Add", "Sub", "Mul", "Div", "Sigmoid", "Tanh", "Softmax")
_PARTS = 4
_ALONG = np.float32(math.sqrt(0.5))
"""This share of a part has half its variance, as the running sums inside it have on average."""
_Part = tuple[ir.Value, ir.Value]
"""The sum of some of the terms, and the root of how many of them are not zero."""


def with_float16_sums(model: ir.Model, on_cpu: bool = True) -> ir.Model:
    return with_float16_rounding(model, partial(_sum_in_float16, on_cpu))


def _sum_in_float16(on_cpu: bool, build: Builder, node: ir.Node) -> None:
    if build.opset < _OLDEST_OPSET:
        return
    build.before(node)
    bias = input_at(node, 2)
    if is_op(node, "GlobalAveragePool"):
        become_identity(node, _pooled(build, node))
        return
    if is_op(node, "MatMul", "Gemm") and not (on_cpu and _is_widened(node, build.opset)):
        parts = list(_dense_parts(build, node))
        if bias is not None and (beta := attribute(node, "beta", 1)) != 1:
            bias = build.op("Mul", bias, np.float32(beta))
    elif is_op(node, "Conv") and len(shape := _constant_shape(operand(node, 1)) or ()) > 2:
        parts = list(_conv_parts(build, node, shape))
        if bias is not None:
            bias = build.op("Reshape", bias, np.array([-1, *[1] * (len(shape) - 2)]))
    else:
        return
    total, last = (bias, None) if _starts_from_bias(node) else (None, bias)
    for part, spread in parts:
        running = _plus(build, build.op("Mul", part, _ALONG), total)
        error = build.op("Mul", build.op("Sub", round_trip(build, running), running), spread)
        total = _plus(build, build.op("Add", part, error), total)
    assert total is not None
    become_identity(node, _plus(build, total, last))


def _is_widened(node: ir.Node, opset: int) -> bool:
    """The runtime computes a product in float32 if none of its neighbours has a float16 kernel."""
    x = operand(node, 0)
    shaped = node.graph.inputs if x.shape is None and node.graph is not None else [x]
    # With a fixed shape, all but a matrix becomes a Gemm between Reshapes, which have one.
    is_fixed = all(z.shape is None or z.shape.is_static() for z in shaped)
    if opset >= _HALF_ARITHMETIC or (is_fixed and rank(x) != 2):
        return False
    makers = (z.producer() for z in node.inputs if z is not None and _constant_shape(z) is None)
    readers = node.outputs[0].consumers()
    return bool(readers) and all(is_op(z, *_WITHOUT_KERNEL) for z in (*makers, *readers))


def _starts_from_bias(node: ir.Node) -> bool:
    """Any but the plainest Gemm goes to a kernel that adds the bias last."""
    bias, plain = input_at(node, 2), {"transA": 0, "transB": 0, "alpha": 1, "beta": 1}
    is_row = bias is None or bias.shape is None or len(bias.shape) == 1
    return is_row and all(attribute(node, name, usual) == usual for name, usual in plain.items())


def _plus(build: Builder, x: ir.Value, y: ir.Value | None) -> ir.Value:
    return x if y is None else build.op("Add", x, y)


def _nonzero(build: Builder, x: ir.Value) -> ir.Value:
    return build.op("Abs", build.op("Sign", x))


def _dense_parts(build: Builder, node: ir.Node) -> Iterator[_Part]:
    x, weight = operand(node, 0), operand(node, 1)
    if attribute(node, "transA"):
        x = build.op("Transpose", x, perm=[1, 0])
    settings = {k: attribute(node, k) for k in ("alpha", "transB") if k in node.attributes}
    shape, last = build.op("Shape", weight), np.array([-1])
    # The last axis but one, or a vector's only one. Ranks may not be known until the model runs.
    axes = build.op("Shape", shape)
    axis = last if attribute(node, "transB") else build.op("Mod", np.array([-2]), axes)
    width = build.op("Gather", shape, axis)
    cuts = [
        build.op("Div", build.op("Mul", width, np.array([n])), np.array([_PARTS]))
        for n in range(_PARTS + 1)
    ]
    for start, end in itertools.pairwise(cuts):
        some = build.op("Slice", x, start, end, last)
        part = build.op(node.op_type, some, build.op("Slice", weight, start, end, axis), **settings)
        # A column to count with, or a vector where the weight is one.
        column = build.op("Concat", build.op("Sub", end, start), np.array([1]), axis=0)
        ones = build.op("Expand", np.float32(1), build.op("Slice", column, np.array([0]), axes))
        yield part, build.op("Sqrt", build.op("MatMul", _nonzero(build, some), ones))


def _conv_parts(build: Builder, node: ir.Node, shape: tuple[int, ...]) -> Iterator[_Part]:
    x, weight, (_, channels, *sides) = operand(node, 0), operand(node, 1), shape
    settings = dict(node.attributes)
    terms = channels * math.prod(sides)
    count = min(_PARTS, terms)
    share = build.reduce("ReduceMean", _nonzero(build, x), 1)
    window = np.full((1, 1, *sides), channels / count, np.float32)
    spread = build.op("Sqrt", build.op("Conv", share, window, **settings | {"group": 1}))
    # The kernel goes through all the channels of one pixel before the next pixel.
    part_of = np.moveaxis((np.arange(terms) * count // terms).reshape(*sides, channels), -1, 0)
    for n in range(count):
        some = build.op("Mul", weight, (part_of == n).astype(np.float32))
        yield build.op("Conv", x, some, **settings), spread


def _constant_shape(weight: ir.Value) -> tuple[int, ...] | None:
    """None unless it is a constant, or restored from one."""
    while (step := weight.producer()) and is_op(step, "Cast", "Mul", "DequantizeLinear"):
        if not all(x is None or is_constant(x) for x in step.inputs[1:]):
            return None
        weight = operand(step, 0)
    return None if weight.const_value is None else tuple(weight.const_value.shape.numpy())


def _pooled(build: Builder, node: ir.Node) -> ir.Value:
    """Term by term, since a long sum of one sign stops growing, which no random error is like."""
    total, term = (
        ir.Value(name=build.fresh(name), type=ir.TensorType(ir.DataType.FLOAT))
        for name in ("total", "term")
    )
    body = ir.Graph([total, term], [], nodes=[], name=build.fresh("sum"))
    body.outputs.append(round_trip(build, build.at_end(body).op("Add", total, term)))
    body.outputs[0].type = total.type
    exact = build.before(node).op("GlobalAveragePool", operand(node, 0))
    terms = build.op("Transpose", build.op("Flatten", operand(node, 0), axis=2), perm=[1, 0])
    sizes = build.op("Shape", terms)
    zeros = build.op("Expand", np.float32(0), build.op("Gather", sizes, np.array([1])))
    count = build.op("Cast", build.op("Gather", sizes, np.array([0])), to=ir.DataType.FLOAT.value)
    sums = build.op("Scan", zeros, terms, body=body, num_scan_inputs=1)
    return build.op("Reshape", build.op("Div", sums, count), build.op("Shape", exact))
