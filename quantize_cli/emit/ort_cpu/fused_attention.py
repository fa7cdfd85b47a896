"""A self-attention and its three projections as onnxruntime's QAttention.

The kernel keeps each head on one thread, from its weights to its result.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.ort_cpu.integer_attention import mask_of_one_head
from quantize_cli.emit.writer import Writer
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.attention import PlainAttention
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import FusedAttention, RoundedLayer


def write_fused_attention(
    writer: Writer,
    attention: PlainAttention,
    fused: FusedAttention,
    layers: Mapping[str, Layer],
    rounded: Mapping[str, RoundedLayer],
) -> None:
    """Comes after the activations are written. It leaves the old nodes unread."""
    name, parts = fused.layers[0], [rounded[name] for name in fused.layers]
    first, weights, mask = writer.nodes[name], [x.weights[0] for x in parts], attention.mask
    codes, width = operand(first, 0), layers[name].weight.shape[-1]
    if not writer.plan.choices[name].fuse_bias and (dequantize := codes.producer()):
        codes = operand(dequantize, 0)
    scale, zero_point = writer.parameters(*writer.ranges.parameters(layers[name].input, 8), 8)
    biases = [np.zeros(width) if x.bias is None else x.bias for x in parts]
    writer.before(attention.weighing)
    shown = mask and writer.shared((mask, "shown"), lambda: _shown_keys(writer, mask, codes))
    node = writer.node(
        "QAttention",
        codes,
        np.concatenate([x.codes.numpy() for x in weights], axis=1),
        np.concatenate(biases, dtype=np.float32),
        scale,
        np.concatenate([np.broadcast_to(x.scale, width) for x in weights]),
        shown,
        zero_point,
        np.int8(0),
        num_heads=attention.heads,
        scale=fused.factor,
    )
    first.name, node.name = writer.fresh("n"), name
    # The runtime cancels this against the model's own merging of the heads.
    split = np.array([0, 0, attention.heads, width // attention.heads])
    heads = writer.op("Reshape", writer.make_contrib(node).outputs[0], split)
    writer.replace(attention.weighing.outputs[0], writer.op("Transpose", heads, perm=[0, 2, 1, 3]))


def _shown_keys(writer: Writer, mask: ir.Value, x: ir.Value) -> ir.Value:
    """[batch, tokens, tokens], with a one for each key that a query may see."""
    is_shown = writer.op("Greater", mask_of_one_head(writer, mask), np.float32(-1))
    shown = writer.op("Cast", is_shown, to=ir.DataType.INT32.value)
    shape = writer.op("Shape", x)
    batch, square = (writer.op("Gather", shape, np.array(axes)) for axes in ([0], [1, 1]))
    whole = writer.op("Expand", shown, writer.op("Concat", batch, np.array([1]), square, axis=0))
    return writer.op("Squeeze", whole, np.array([1]))
