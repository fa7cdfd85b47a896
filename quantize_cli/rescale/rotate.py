"""Rotates the residual stream, so that no channel of it is an outlier, for weights in 4 bits.

The rotation R and each norm's gain go into the weights. Where none can take them, as at a tied
head or at vectors that the caller gives, one small dense layer does. The cache is as it was.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, is_op, name_of, remove_unused
from quantize_cli.graph.parts import is_joined
from quantize_cli.graph.rewrite import constant_operand, operand
from quantize_cli.graph.store import rewritten
from quantize_cli.numerics.rotation import spread_out
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer, find_layers, layer_of
from quantize_cli.plan.tied_weights import table_mirrors
from quantize_cli.rescale.residual_stream import Residual, after_gain, streams_of

_MOST_ADDED = 2  # Layers for one stream: where it begins, and where it ends.
_LEAST_NORMS = 3  # With fewer it is no stack of layers.


def with_rotated_streams(source: ir.Model) -> tuple[ir.Model, int]:
    """A copy, and the number of layers whose weights were rotated."""
    model = source.clone()
    layers, count = find_layers(model), 0
    if any(layer.follows for layer in layers.values()):  # Two branches share their weights.
        return source, 0
    streams = [x for x in streams_of(model, layers) if x.is_sealed and len(x.gains) >= _LEAST_NORMS]
    mirrors = table_mirrors(layers) if streams else {}
    for stream in streams:
        count += _rotate(model, stream, layers, mirrors)
    remove_unused(model)
    return model, count


def _rotate(
    model: ir.Model, stream: Residual, layers: Mapping[str, Layer], mirrors: Mapping[str, str]
) -> int:
    build = Builder(model)
    if is_joined(model):  # A table in another file is stored apart in any case.
        mirrors = {n: x for n, x in mirrors.items() if x.partition("/")[0] == n.partition("/")[0]}
    after = {use: after_gain(use[0], layers) for use in stream.gains}
    tied = {use for use, x in after.items() if any(node.name in mirrors for node in x.readers)}
    unsealed = {use for use, x in after.items() if not x.is_sealed}
    entering = dict.fromkeys(operand(*use) for use in stream.entries)
    width = constant_operand(*stream.gains[0]).size
    has_width = all(constant_operand(*use).shape[-1:] == (width,) for use in stream.biases)
    heads = {mirrors[name_of(x)] for use in tied for x in after[use].readers if x.name in mirrors}
    tables = {x.name for x in stream.writers} & set(mirrors.values())
    is_dear = len(tied | unsealed) + len(entering) > _MOST_ADDED
    if is_dear or tied & unsealed or heads != tables or not has_width:
        return 0

    def add_layer(value: ir.Value, matrix: Array) -> ir.Value:
        node = build.node("MatMul", value, np.ascontiguousarray(matrix))
        node.name = build.fresh(f"{name_of(value)}/rotation")
        return node.outputs[0]

    for node in stream.writers:
        _turn(node, build, outputs=True)
    for node in stream.readers:
        _turn(node, build)
    for node, index in stream.biases:
        node.replace_input_with(
            index, build.before(node).const(spread_out(constant_operand(node, index)))
        )
    order = {node: place for place, node in enumerate(stream.gains[0][0].graph or ())}
    for value in entering:
        uses = sorted(
            (x for x in stream.entries if operand(*x) is value), key=lambda x: order.get(x[0], 0)
        )
        build.before(uses[0][0])
        turned = add_layer(value, spread_out(np.eye(width, dtype=np.float32)))
        for node, index in uses:
            node.replace_input_with(index, turned)
    ones = build.at_end(model.graph).const(np.ones(width, np.float32))
    for (node, index), following in after.items():
        gain, use = constant_operand(node, index), (node, index)
        node.replace_input_with(index, ones)
        if use in tied or use in unsealed:
            back = spread_out(np.diag(gain), 0)
            matrix = spread_out(back) if use in tied else back
            build.after(node).intercept(node.outputs[0], partial(add_layer, matrix=matrix))
        for reader in () if use in unsealed else following.readers:
            _turn(reader, build, gain=None if use in tied else gain)
    return len({*stream.writers, *stream.readers, *(x for y in after.values() for x in y.readers)})


def _turn(node: ir.Node, build: Builder, outputs: bool = False, gain: Array | None = None) -> None:
    """Rotates a layer's inputs, after taking in their gain, or its outputs."""
    layer = layer_of(node)
    assert layer is not None
    weight = layer.weight
    axis = weight.axis if outputs and layer.kind == "dense" else 1 - weight.axis

    def change(values: Array) -> Array:
        return spread_out(values if gain is None else values * np.expand_dims(gain, 1 - axis), axis)

    node.replace_input_with(
        weight.index, build.before(node).const(rewritten(weight.tensor, change))
    )
    if outputs and is_op(node, "Gemm") and layer.bias is not None:
        node.replace_input_with(2, build.const(spread_out(layer.bias.tensor.numpy())))
