"""GELU and LayerNorm in the form that an accelerator takes, however an exporter spelled them.

It has no Erf, and would round each step of a norm on its own. Its LayerNorm needs a bias, and
has only 8 bits for the gain, so the real gain and bias become nodes of their own.
"""

import math

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import (
    Builder,
    attribute,
    constant,
    input_at,
    is_op,
    rank,
    remove_unused,
    sole_reader,
)
from quantize_cli.graph.rewrite import become, follow_with, nodes_of, operand


def join_spelled_out(model: ir.Model) -> None:
    """Needs opset 20, and known shapes."""
    build = Builder(model)
    for erf in nodes_of(model, "Erf"):
        if found := gelu_around(erf):
            become(found[1], "Gelu", found[0])
    for norm in nodes_of(model, "LayerNormalization"):
        _split_affine(build, norm)
    for root in nodes_of(model, "Sqrt"):
        _join_norm(build, root)
    for scaling in nodes_of(model, "Mul", "Div"):
        _give_scalars_an_axis(build, scaling)
    remove_unused(model)


def gelu_around(erf: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    """The x and the last node of x * (1 + erf(x / sqrt 2)) / 2, with its factors in any order."""
    scaled, add = operand(erf, 0).producer(), sole_reader(erf.outputs[0])
    x = _beside(scaled, "Div", math.sqrt(2)) or _beside(scaled, "Mul", math.sqrt(0.5))
    if x is None or add is None or _beside(add, "Add", 1) is None:
        return None
    first = sole_reader(add.outputs[0])
    if first is None or not is_op(first, "Mul"):
        return None
    other, last = _other(first, add.outputs[0]), sole_reader(first.outputs[0])
    if _beside(other.producer(), "Mul", 0.5) is x:
        return x, first
    if last is not None and is_op(last, "Mul"):
        factors = other, _other(last, first.outputs[0])
        if x in factors and any(_is_number(factor, 0.5) for factor in factors):
            return x, last
    return None


def _join_norm(build: Builder, root: ir.Node) -> None:
    """(x - mean) / sqrt(mean of its square + epsilon)."""
    division, add = sole_reader(root.outputs[0]), operand(root, 0).producer()
    if division is None or add is None or not (is_op(division, "Div") and is_op(add, "Add")):
        return
    centred, epsilon = operand(division, 0), constant(add.inputs[1])
    difference, squares = centred.producer(), _averaged(operand(add, 0))
    if difference is None or squares is None or epsilon is None or epsilon.size != 1:
        return
    if not is_op(difference, "Sub") or _beside(squares.producer(), "Pow", 2) is not centred:
        return
    x = operand(difference, 0)
    width = x.shape[-1] if x.shape else None
    if _averaged(operand(difference, 1)) is x and isinstance(width, int):
        become(division, "LayerNormalization", x, *_neutral(build.before(division), (width,)))
        division.attributes.add(ir.AttrFloat32("epsilon", float(epsilon.item())))


def _split_affine(build: Builder, norm: ir.Node) -> None:
    gain, bias = operand(norm, 1), input_at(norm, 2)
    if (values := constant(gain)) is None:
        return
    if bias is not None:
        follow_with(build, norm, "Add", bias)
    follow_with(build, norm, "Mul", gain)
    become(norm, norm.op_type, operand(norm, 0), *_neutral(build.before(norm), values.shape))


def _give_scalars_an_axis(build: Builder, node: ir.Node) -> None:
    """QNN silently drops a factor with no axis between a MatMul and an Add, as in attention."""
    for index in (0, 1):
        values = constant(node.inputs[index])
        is_scalar = values is not None and values.ndim == 0 and values.dtype == np.float32
        if values is not None and is_scalar and rank(operand(node, 1 - index)):
            node.replace_input_with(index, build.before(node).const(values.reshape(1)))


def _neutral(build: Builder, shape: tuple[int, ...]) -> list[ir.Value]:
    return [build.const(np.full(shape, value, np.float32)) for value in (1, 0)]


def _averaged(mean: ir.Value) -> ir.Value | None:
    """The value of which this is the mean along the last axis."""
    node = mean.producer()
    if node is None or not is_op(node, "ReduceMean") or not attribute(node, "keepdims", 1):
        return None
    x, axes = operand(node, 0), constant(input_at(node, 1))
    return x if axes is not None and axes.tolist() in ([-1], [(rank(x) or 0) - 1]) else None


def _beside(node: ir.Node | None, op_type: str, number: float) -> ir.Value | None:
    """The other operand, if the node is this operation with this number."""
    if node is None or not is_op(node, op_type):
        return None
    places = (1, 0) if op_type in ("Add", "Mul") else (1,)
    return next((node.inputs[1 - i] for i in places if _is_number(node.inputs[i], number)), None)


def _is_number(value: ir.Value | None, number: float) -> bool:
    values = constant(value)
    return (
        values is not None
        and values.size == 1
        and math.isclose(values.item(), number, rel_tol=1e-4)
    )


def _other(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, int(node.inputs[0] is value))
