"""Writes a group's chosen scale and shift into the graph, leaving its outputs as they were."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder
from quantize_cli.graph.rewrite import constant_operand, operand
from quantize_cli.graph.store import rewritten
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer, layer_of
from quantize_cli.rescale.group import ChannelGroup
from quantize_cli.rescale.shift_sites import ShiftSite


def fold_scale(group: ChannelGroup, scale: Array, builder: Builder) -> None:
    of = {value: scale[places] for value, places in group.places.items()}
    read = {node: of[operand(node, 0)] for node in group.readers}
    if not group.folds:
        _insert(group, "Mul", 1 / scale, builder)
    for node, index in group.constants:
        _set(node, index, constant_operand(node, index) / of[node.outputs[0]], builder)
    for node in group.writers:
        layer, own = _layer(node), of[node.outputs[0]]
        shape = [-1 if axis == layer.weight.axis else 1 for axis in range(len(layer.weight.shape))]
        _scale_weight(node, np.divide, own.reshape(shape), builder)
        if layer.bias is not None and layer.bias.node == node.name:
            _set(node, 2, constant_operand(node, 2) / own, builder)
    for node in group.readers:
        weight = _layer(node).weight
        by_input = read[node].reshape(weight.groups, -1)
        if weight.convolves:
            by_input = by_input.repeat(weight.shape[0] // weight.groups, axis=0)
            factors = by_input.reshape(*by_input.shape, *[1] * (len(weight.shape) - 2))
        else:
            factors = by_input.T if weight.axis else by_input
        _scale_weight(node, np.multiply, factors, builder)


def _scale_weight(node: ir.Node, how: np.ufunc, factors: Array, builder: Builder) -> None:
    scaled = rewritten(_layer(node).weight.tensor, lambda values: how(values, factors))
    node.replace_input_with(1, builder.before(node).const(scaled))


def fold_shift(
    group: ChannelGroup,
    sites: Sequence[ShiftSite],
    shift: Array,
    scale: Array | None,
    builder: Builder,
) -> None:
    """Comes after the scale is folded."""
    scaled = shift if scale is None else shift / scale
    for node, index, sign in sites:
        change = sign * (scaled if group.folds else shift)
        _set(node, index, constant_operand(node, index) + change, builder)
    if not sites:
        _insert(group, "Sub", scaled, builder)
    for node in group.readers:
        layer = _layer(node)
        _add_to_bias(node, layer, scaled @ layer.weight.matrix()[0], builder)


def _insert(group: ChannelGroup, op_type: str, values: Array, builder: Builder) -> None:
    """One node for all the readers in a graph, so that they still share one Q."""
    changed: dict[object, ir.Value] = {}
    for node in group.readers:
        if node.graph not in changed:
            window = _layer(node).window
            shaped = values.reshape(-1, *[1] * len(window.kernel if window else ()))
            changed[node.graph] = builder.before(node).op(op_type, node.inputs[0], shaped)
        node.replace_input_with(0, changed[node.graph])


def _add_to_bias(node: ir.Node, layer: Layer, extra: Array, builder: Builder) -> None:
    if layer.bias is not None:
        holder = node if layer.bias.node == node.name else node.outputs[0].consumers()[0]
        _set(holder, layer.bias.index, layer.bias.tensor.numpy() + extra, builder)
    elif layer.takes_bias:
        node.resize_inputs(3)
        _set(node, 2, extra, builder)
    else:
        builder.after(node).intercept(node.outputs[0], lambda y: builder.op("Add", y, extra))


def _layer(node: ir.Node) -> Layer:
    """As it is now: a layer that reads one group may have been changed as another's writer."""
    layer = layer_of(node)
    assert layer is not None
    return layer


def _set(node: ir.Node, index: int, values: Array, builder: Builder) -> None:
    node.replace_input_with(
        index, builder.before(node).const(values.astype(np.float32, copy=False))
    )
