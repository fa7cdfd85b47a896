"""The bias of an attention's keys adds the same to every score of a row, which Softmax ignores."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import attribute, sole_reader
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.attention import PlainAttention, factor_of, projection_of
from quantize_cli.plan.layers import Layer

_TOKENS_LAST = [0, 2, 3, 1]


def key_biases(
    writer: Writer, attentions: Iterable[PlainAttention], layers: Mapping[str, Layer]
) -> list[tuple[ir.Node, int]]:
    """Each Add that would take a pass of its own for nothing, with the bias's place in it."""
    keys = {_source_of_keys(attention.product) for attention in attentions}
    found = []
    for name, layer in layers.items() if keys else ():
        choice = writer.plan.choices[name]
        if layer.bias is None or choice.fuse_bias or not choice.spec.is_integer:
            continue
        projection = projection_of(writer.nodes[name], layer) if layer.kind == "dense" else None
        last = projection and projection.transpose
        if last and last in keys and list(attribute(last, "perm")) == _TOKENS_LAST:
            found.append((writer.nodes[layer.bias.node], layer.bias.index))
    return found


def _source_of_keys(product: ir.Node) -> ir.Node | None:
    keys = operand(product, 1)
    step = keys.producer() if sole_reader(keys) else None
    return operand(step, 0).producer() if step and factor_of(step) else step
