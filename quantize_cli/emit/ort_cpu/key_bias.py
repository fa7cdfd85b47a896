"""The bias of an attention's keys adds the same to every score of a row, which Softmax ignores."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.attention import TOKENS_LAST
from quantize_cli.graph.edit import name_of
from quantize_cli.plan.attention import PlainAttention, projection_of
from quantize_cli.plan.layers import Layer


def key_biases(
    writer: Writer, attentions: Iterable[PlainAttention], layers: Mapping[str, Layer]
) -> list[tuple[ir.Node, int]]:
    """Each Add that would take a pass of its own for nothing, with the bias's place in it."""
    found = []
    for attention in attentions:
        _, keys, _, _ = attention.operands()
        if projection := projection_of(keys, layers, TOKENS_LAST):
            name = name_of(projection.layer)
            bias, choice = layers[name].bias, writer.plan.choices[name]
            if bias is not None and choice.spec.is_integer and not choice.fuse_bias:
                found.append((writer.nodes[bias.node], bias.index))
    return found
