"""Gives MatMul and Einsum weights the form that integer kernels take: a matrix, on the right."""

import itertools

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, is_constant, rank
from quantize_cli.graph.rewrite import (
    float_constant,
    follow_with,
    nodes_of,
    operand,
    set_constant,
    swap_last_axes,
)


def normalize_matmuls(model: ir.Model) -> None:
    build = Builder(model)
    for node in nodes_of(model, "Einsum"):
        _as_matmul(build, node)
    for node in nodes_of(model, "MatMul"):
        _move_weight_right(build, node)
        _make_weight_a_matrix(build, node)


def _as_matmul(build: Builder, node: ir.Node) -> None:
    """The equations "...k,kn->...n" and "...k,nk->...n", under any letters, are dense layers."""
    terms, _, result = attribute(node, "equation").replace(" ", "").partition("->")
    if len(node.inputs) != 2 or (weight := float_constant(node.inputs[1])) is None:
        return
    x, w = terms.split(",")
    k, n = x[-1:], result[-1:]
    letters = x.replace("...", "") + n
    is_dense = (k + n).isalpha() and x[:-1] == result[:-1] and len(set(letters)) == len(letters)
    if not is_dense or len(w) != 2 or w not in (k + n, n + k) or 1 in weight.shape.numpy():
        return  # Einsum may broadcast an axis of size 1, which MatMul would refuse
    if w == n + k:
        set_constant(build, node, 1, weight.numpy().T)
    node.op_type = "MatMul"
    node.attributes.clear()


def _move_weight_right(build: Builder, node: ir.Node) -> None:
    """W @ x = (x' @ W')', where ' swaps the last two axes and leaves a vector as it is."""
    weight, x = float_constant(node.inputs[0]), operand(node, 1)
    x_rank = rank(x)
    if weight is None or is_constant(x) or x_rank is None:
        return
    w_rank = len(weight.shape)
    if w_rank >= 2:
        set_constant(build, node, 0, np.swapaxes(weight.numpy(), -1, -2))
    if x_rank >= 2:
        x = build.before(node).op("Transpose", x, perm=swap_last_axes(x_rank))
        x.shape = ir.Shape([None] * x_rank)
    node.replace_input_with(1, node.inputs[0])
    node.replace_input_with(0, x)
    if min(w_rank, x_rank) >= 2:
        follow_with(build, node, "Transpose", perm=swap_last_axes(max(w_rank, x_rank)))


def _make_weight_a_matrix(build: Builder, node: ir.Node) -> None:
    weight, x_rank = float_constant(node.inputs[1]), rank(operand(node, 0))
    if weight is None:
        return
    shape = weight.shape.numpy()
    if len(shape) == 1:
        set_constant(build, node, 1, weight.numpy()[:, None])
        follow_with(build, node, "Squeeze", np.array([-1], np.int64))
        return
    ones = len(list(itertools.takewhile(lambda size: size == 1, shape[:-2])))
    if ones and x_rank is not None:
        set_constant(build, node, 1, weight.numpy().reshape(shape[ones:]))
        lost = len(shape) - max(x_rank, len(shape) - ones)
        if lost > 0:
            follow_with(build, node, "Unsqueeze", np.arange(lost, dtype=np.int64))
