"""Rewrites each Gemm as x @ W + b, with W a constant (transposed or not) and b a vector."""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_constant
from quantize_cli.graph.rewrite import (
    constant_operand,
    float_constant,
    follow_with,
    nodes_of,
    operand,
    set_constant,
)


def normalize_gemms(model: ir.Model) -> None:
    """A Gemm without a float weight has nothing to gain, and stays as it is."""
    build = Builder(model)
    for node in nodes_of(model, "Gemm"):
        on_left = float_constant(node.inputs[0]) is not None and not is_constant(node.inputs[1])
        if not on_left and float_constant(node.inputs[1]) is None:
            continue
        _apply_beta(build, node)
        if on_left:
            _move_weight_right(build, node)
        _apply_alpha(build, node)
        _transpose_input_outside(build, node)
        _make_bias_a_vector(build, node)


def _apply_beta(build: Builder, node: ir.Node) -> None:
    """Leaves a constant bias or none."""
    beta, bias = np.float32(attribute(node, "beta", 1.0)), input_at(node, 2)
    node.attributes.pop("beta", None)
    if bias is None or beta == 0:
        node.resize_inputs(2)
    elif not is_constant(bias):
        _add_bias_outside(
            build, node, build.before(node).op("Mul", bias, beta) if beta != 1 else bias
        )
    elif beta != 1:
        set_constant(build, node, 2, constant_operand(node, 2) * beta)


def _apply_alpha(build: Builder, node: ir.Node) -> None:
    if (alpha := np.float32(attribute(node, "alpha", 1.0))) != 1:
        set_constant(build, node, 1, constant_operand(node, 1) * alpha)
    node.attributes.pop("alpha", None)


def _move_weight_right(build: Builder, node: ir.Node) -> None:
    """W @ x + b = (x' @ W' + b')', where ' transposes."""
    weight, x = node.inputs[:2]
    flags = {"transA": attribute(node, "transB", 0), "transB": attribute(node, "transA", 0)}
    node.replace_input_with(0, x)
    node.replace_input_with(1, weight)
    for name, flag in flags.items():
        node.attributes[name] = ir.AttrInt64(name, int(not flag))
    if input_at(node, 2) is not None:
        set_constant(build, node, 2, np.atleast_2d(constant_operand(node, 2)).T)
    follow_with(build, node, "Transpose", perm=[1, 0])


def _transpose_input_outside(build: Builder, node: ir.Node) -> None:
    if attribute(node, "transA", 0):
        node.replace_input_with(0, build.before(node).op("Transpose", node.inputs[0], perm=[1, 0]))
    node.attributes.pop("transA", None)


def _make_bias_a_vector(build: Builder, node: ir.Node) -> None:
    bias, weight = constant(input_at(node, 2)), operand(node, 1).const_value
    if bias is None or weight is None:
        return
    columns = weight.shape.numpy()[0 if attribute(node, "transB", 0) else 1]
    if bias.ndim == 2 and len(bias) != 1:
        _add_bias_outside(build, node, operand(node, 2))
    elif bias.shape != (columns,):
        set_constant(build, node, 2, np.broadcast_to(bias.ravel(), columns))


def _add_bias_outside(build: Builder, node: ir.Node, bias: ir.Value) -> None:
    follow_with(build, node, "Add", bias)
    node.resize_inputs(2)
