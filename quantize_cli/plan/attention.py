"""The attentions that integer kernels can take, and the dense layers that make their heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.graph.attention import AttentionNodes, attentions_in, has_own_softmax, split_into
from quantize_cli.graph.edit import constant, is_constant, is_op, name_of, rank, sole_reader
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.operators import WEIGHTED

_BY_VALUE = ("Where", "And", "Or", "Not", "Cast", "Add", "Sub", "Mul")


@dataclass(frozen=True)
class PlainAttention(AttentionNodes):
    """Of queries [batch, heads, tokens, size] and keys [batch, heads, size, tokens]."""

    factor: float
    mask: ir.Value | None
    """The same for every head."""
    heads: int


def find_attentions(model: ir.Model) -> dict[str, PlainAttention]:
    """By the name of each Softmax."""
    found = filter(None, map(_plain, attentions_in(model.graph)))
    return {name_of(attention.softmax): attention for attention in found}


def _plain(found: AttentionNodes) -> PlainAttention | None:
    scoring = found.product, *(node for node, _ in found.to_softmax)
    # No rewrite gives the scores or the maps of all heads at once.
    is_seen = found.softmax.outputs[0].is_graph_output() or not _are_private(*scoring)
    if is_seen or not has_own_softmax(found.weighing) or not (steps := found.factor_and_mask()):
        return None
    (factor, mask), keys = steps, operand(found.product, 1)
    heads, *others = map(_heads, (operand(found.product, 0), keys, operand(found.weighing, 1)))
    if not heads or others != [heads, heads] or _is_cached(keys):
        return None
    suits = mask is None or _suits_every_head(mask)
    return PlainAttention(**vars(found), factor=factor, mask=mask, heads=heads) if suits else None


def _are_private(*nodes: ir.Node) -> bool:
    return all(sole_reader(node.outputs[0]) for node in nodes)


def _is_cached(keys: ir.Value) -> bool:
    """A decoder would quantize its whole cache again for each token."""
    while (node := keys.producer()) and node.op_type not in WEIGHTED and node.inputs:
        keys = operand(node, 0)
    return keys.is_graph_input()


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
    fits = rank(x) == 4 and x.dtype == ir.DataType.FLOAT
    return x.shape[1] if fits and x.shape and isinstance(x.shape[1], int) else None


class Projection(NamedTuple):
    layer: ir.Node
    reshape: ir.Node
    transpose: ir.Node
    heads: list[int]
    """Their number and width."""


def projection_of(
    heads: ir.Value, layers: Mapping[str, Layer], *orders: tuple[int, ...]
) -> Projection | None:
    """The dense layer that makes these heads for a product, and for nothing else."""
    if not (split := split_into(heads, *orders)) or not _is_multiplied(split[1]):
        return None
    last, target = operand(split[0], 0).producer(), constant(split[0].inputs[1])
    if last is None or target is None:
        return None
    for node in (last, *last.predecessors()):
        layer, result = layers.get(name_of(node)), node.outputs[0]
        if layer and (node is last or (layer.bias and layer.bias.node == last.name)):
            fits = layer.kind == "dense" and _are_private(node, last, split[0])
            sizes = fits and _split_of(target.tolist(), result, layer.weight.shape[-1])
            return Projection(node, *split, sizes) if sizes else None
    return None


def _split_of(target: list[int], whole: ir.Value, width: int) -> list[int] | None:
    """The last two sizes of a target that splits the last axis and changes no other."""
    if len(target) != 4 or whole.shape is None or len(whole.shape) != 3:
        return None
    kept = sum(target[axis] in (0, whole.shape[axis]) for axis in (0, 1))
    splits = min(target[2:]) > 0 and target[2] * target[3] == width
    return target[2:] if 0 not in target[2:] and (kept == 2 or (kept and splits)) else None


def _is_multiplied(transpose: ir.Node) -> bool:
    reader = sole_reader(transpose.outputs[0])
    if reader is not None and is_op(reader, "Mul", "Div") and any(map(is_constant, reader.inputs)):
        reader = sole_reader(reader.outputs[0])
    return is_op(reader, "MatMul")
