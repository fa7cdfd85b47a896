"""Lets attention read its queries, keys and values where their projections leave them.

Splitting [batch, tokens, width] into heads ends in a Transpose, which copies each of the three.
From [tokens, batch, width], onnxruntime folds that Transpose into the product's strides. So the
projections' shared input is turned instead: one copy, and mostly of 8-bit codes.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.attention import SWAP_HEADS, TOKENS_LAST, order_of
from quantize_cli.graph.edit import is_op, name_of
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.attention import Projection, projection_of
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import Choice

_TOKENS_FIRST = [1, 0, 2]
_TURNED: dict[tuple[int, ...], list[int]] = {SWAP_HEADS: [1, 2, 0, 3], TOKENS_LAST: [1, 2, 3, 0]}


def put_tokens_first(writer: Writer, layers: Mapping[str, Layer]) -> None:
    """Comes after the activations are written, and before the layers are."""
    swapped = (node.outputs[0] for node in writer.nodes.values() if is_op(node, "Transpose"))
    split = {x.layer: x for heads in swapped if (x := projection_of(heads, layers, *_TURNED))}
    readers: defaultdict[object, list[Projection | None]] = defaultdict(list)
    for name, layer in layers.items():
        node, choice = writer.nodes[name], writer.plan.choices[name]
        if layer.kind == "dense" and _may_turn(choice):
            alike = node.inputs[0], node.graph, choice.fuse_bias, choice.spec.static_bits
            readers[alike].append(split.get(node))
    for group in readers.values():
        projections = [projection for projection in group if projection is not None]
        if not projections:
            continue
        first = projections[0].layer
        choice = writer.plan.choices[name_of(first)]
        # Unless it is the codes that are turned, a reader left behind would quantize them again.
        if choice.spec.static_bits or len(projections) == len(group):
            turned = writer.before(first).op("Transpose", first.inputs[0], perm=_TOKENS_FIRST)
            if choice.spec.static_bits and not choice.fuse_bias:
                # The runtime moves the Transpose onto the codes.
                parameters = writer.ranges.parameters(layers[name_of(first)].input, 8)
                turned = writer.round_trip(turned, *parameters, 8)
            for projection in projections:
                _turn(writer, projection, turned)


def _may_turn(choice: Choice) -> bool:
    return choice.spec.is_integer and (choice.writer != "qdq" or choice.spec.static_bits == 8)


def _turn(writer: Writer, projection: Projection, x: ir.Value) -> None:
    layer, reshape, transpose, heads = projection
    layer.replace_input_with(0, x)
    reshape.replace_input_with(1, writer.before(reshape).const(np.array([0, 0, *heads], np.int64)))
    reshape.attributes.pop("allowzero", None)
    transpose.attributes.add(ir.AttrInt64s("perm", _TURNED[order_of(transpose)]))
    for value in (layer.outputs[0], operand(reshape, 0), reshape.outputs[0]):
        value.shape = None
