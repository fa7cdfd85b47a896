"""Lets attention read its queries, keys and values where their projections leave them.

Splitting [batch, tokens, width] into heads ends in a Transpose, which copies each of the three.
From [tokens, batch, width], onnxruntime folds that Transpose into the product's strides. So the
projections' shared input is turned instead: one copy, and mostly of 8-bit codes.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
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
from quantize_cli.plan.types import Choice

_TOKENS_FIRST = [1, 0, 2]
_TURNED = {(0, 2, 1, 3): [1, 2, 0, 3], (0, 2, 3, 1): [1, 2, 3, 0]}


class _Projection(NamedTuple):
    layer: ir.Node
    reshape: ir.Node
    transpose: ir.Node
    heads: list[int]
    """Their number and width."""


def put_tokens_first(writer: Writer, layers: Mapping[str, Layer]) -> None:
    """Comes after the activations are written, and before the layers are."""
    readers: defaultdict[object, list[_Projection | None]] = defaultdict(list)
    for name, layer in layers.items():
        node = writer.nodes[name]
        if layer.kind == "dense" and _may_turn(writer.plan.choices[name]):
            readers[node.inputs[0], node.graph, writer.plan.choices[name].fuse_bias].append(
                _projection(node, layer)
            )
    for group in readers.values():
        projections = [projection for projection in group if projection is not None]
        if not projections:
            continue
        first = projections[0].layer
        choice = writer.plan.choices[name_of(first)]
        # Unless it is the codes that are turned, a reader left behind would quantize them again.
        if choice.fuse_bias or len(projections) == len(group):
            turned = writer.before(first).op("Transpose", first.inputs[0], perm=_TOKENS_FIRST)
            if choice.fuse_bias:
                writer.skip_node()
            for projection in projections:
                _turn(writer, projection, turned)


def _may_turn(choice: Choice) -> bool:
    """Plain Q/DQ is left as other tools expect to find it."""
    return choice.spec.is_integer and choice.writer != "qdq"


def _projection(node: ir.Node, layer: Layer) -> _Projection | None:
    reshape = sole_reader(node.outputs[0])
    if reshape is not None and layer.bias is not None and reshape.name == layer.bias.node:
        reshape = sole_reader(reshape.outputs[0])
    if reshape is None or not is_op(reshape, "Reshape") or rank(node.outputs[0]) != 3:
        return None
    transpose, target = sole_reader(reshape.outputs[0]), constant(reshape.inputs[1])
    if transpose is None or not is_op(transpose, "Transpose") or target is None:
        return None
    if tuple(attribute(transpose, "perm", ())) not in _TURNED or not _is_multiplied(transpose):
        return None
    heads = _heads(target.tolist(), list(node.outputs[0].shape or ()), layer.weight.shape[-1])
    return _Projection(node, reshape, transpose, heads) if heads else None


def _heads(target: list[int], sizes: list[object], width: int) -> list[int] | None:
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


def _turn(writer: Writer, projection: _Projection, x: ir.Value) -> None:
    layer, reshape, transpose, heads = projection
    layer.replace_input_with(0, x)
    reshape.replace_input_with(1, writer.before(reshape).const(np.array([0, 0, *heads], np.int64)))
    reshape.attributes.pop("allowzero", None)
    transpose.attributes.add(ir.AttrInt64s("perm", _TURNED[tuple(attribute(transpose, "perm"))]))
    for value in (layer.outputs[0], operand(reshape, 0), reshape.outputs[0]):
        value.shape = None
