"""Recognising attention, and the dense layers that make its queries, keys and values."""

from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.graph.edit import (
    attribute,
    constant,
    is_constant,
    is_op,
    name_of,
    rank,
    sole_reader,
)
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.operators import WEIGHTED

_BY_VALUE = ("Where", "And", "Or", "Not", "Cast", "Add", "Sub", "Mul")
_HEADS_FIRST = ((0, 2, 1, 3), (0, 2, 3, 1))


class PlainAttention(NamedTuple):
    product: ir.Node
    """Of queries [batch, heads, tokens, size] and keys [batch, heads, size, tokens]."""
    factor: float
    mask: ir.Value | None
    """The same for every head."""
    weighing: ir.Node
    heads: int


def find_attentions(model: ir.Model) -> dict[str, PlainAttention]:
    """By the name of each Softmax."""
    products = (node for node in model.graph if is_op(node, "MatMul"))
    pairs = ((softmax, node) for node in products if (softmax := softmax_before(node)))
    found = {name_of(softmax): _attention(softmax, weighing) for softmax, weighing in pairs}
    return {name: attention for name, attention in found.items() if attention}


def softmax_before(weighing: ir.Node) -> ir.Node | None:
    """The one whose rows this product alone reads, past the zeros that fill a fully masked row."""
    step = _only_source(weighing)
    readers: set[ir.Node | None] = {weighing}
    if step and is_op(step, "Where") and is_op(test := operand(step, 0).producer(), "IsNaN"):
        step, readers = operand(step, 2).producer(), {step, test}
    if step is None or not is_op(step, "Softmax") or attribute(step, "axis", -1) not in (-1, 3):
        return None
    return step if set(step.outputs[0].consumers()) == readers else None


def _attention(softmax: ir.Node, weighing: ir.Node) -> PlainAttention | None:
    if softmax.outputs[0].is_graph_output():
        return None  # No rewrite gives the maps of all heads at once.
    step, mask = _only_source(softmax), None
    if step and is_op(step, "Add") and _suits_every_head(operand(step, 1)):
        mask, step = operand(step, 1), _only_source(step)
    if factor := factor_of(step):
        step = step and _only_source(step)
    if step is None or not is_op(step, "MatMul"):
        return None
    heads, *others = map(_heads, (operand(step, 0), operand(step, 1), operand(weighing, 1)))
    if not heads or others != [heads, heads] or _is_cached(operand(step, 1)):
        return None
    return PlainAttention(step, factor or 1.0, mask, weighing, heads)


def factor_of(node: ir.Node | None) -> float | None:
    """The number by which a Mul or a Div scales its first input."""
    number = constant(node.inputs[1]) if node and is_op(node, "Mul", "Div") else None
    if number is None or number.size != 1 or not number.item():
        return None
    return float(number.item() ** (1 if is_op(node, "Mul") else -1))


def _is_cached(keys: ir.Value) -> bool:
    """A decoder would quantize its whole cache again for each token."""
    while (node := keys.producer()) and node.op_type not in WEIGHTED and node.inputs:
        keys = operand(node, 0)
    return keys.is_graph_input()


def _only_source(node: ir.Node) -> ir.Node | None:
    value = operand(node, 0)
    return value.producer() if sole_reader(value) is node else None


def _suits_every_head(mask: ir.Value) -> bool:
    """Also where its size along the heads is not known, if it can only be repeated there."""
    if mask.shape is None:
        return False
    if len(mask.shape) < 3 or mask.shape[-3] == 1:
        return True
    node = mask.producer()
    if node is None or not is_op(node, "Expand", *_BY_VALUE):
        return False
    sources = node.inputs[:1] if is_op(node, "Expand") else node.inputs
    return all(x is not None and _suits_every_head(x) for x in sources)


def _heads(x: ir.Value) -> int | None:
    fits = rank(x) == 4 and x.dtype == ir.DataType.FLOAT and not is_constant(x)
    return x.shape[1] if fits and x.shape and isinstance(x.shape[1], int) else None


class Projection(NamedTuple):
    layer: ir.Node
    reshape: ir.Node
    transpose: ir.Node
    heads: list[int]
    """Their number and width."""


def projection_of(node: ir.Node, layer: Layer) -> Projection | None:
    reshape = sole_reader(node.outputs[0])
    if reshape is not None and layer.bias is not None and reshape.name == layer.bias.node:
        reshape = sole_reader(reshape.outputs[0])
    if reshape is None or not is_op(reshape, "Reshape") or rank(node.outputs[0]) != 3:
        return None
    transpose, target = sole_reader(reshape.outputs[0]), constant(reshape.inputs[1])
    if transpose is None or not is_op(transpose, "Transpose") or target is None:
        return None
    if tuple(attribute(transpose, "perm", ())) not in _HEADS_FIRST or not _is_multiplied(transpose):
        return None
    heads = _split_of(target.tolist(), list(node.outputs[0].shape or ()), layer.weight.shape[-1])
    return Projection(node, reshape, transpose, heads) if heads else None


def _split_of(target: list[int], sizes: list[object], width: int) -> list[int] | None:
    """The last two sizes of a target that splits the last axis and changes no other."""
    if len(target) != 4:
        return None
    kept = sum(target[axis] in (0, sizes[axis]) for axis in (0, 1))
    splits = min(target[2:]) > 0 and target[2] * target[3] == width
    return target[2:] if 0 not in target[2:] and (kept == 2 or (kept and splits)) else None


def _is_multiplied(transpose: ir.Node) -> bool:
    reader = sole_reader(transpose.outputs[0])
    if reader is not None and is_op(reader, "Mul", "Div") and any(map(is_constant, reader.inputs)):
        reader = sole_reader(reader.outputs[0])
    return is_op(reader, "MatMul")
