"""Folds BatchNorm and per-channel Mul, Div, Add and Sub into the layer before them.

For each output channel, (W x + b) * scale + shift = (W * scale) x + (b * scale + shift).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import (
    Builder,
    attribute,
    constant,
    input_at,
    is_op,
    name_of,
    rank,
    sole_reader,
)
from quantize_cli.graph.rewrite import (
    constant_operand,
    float_constant,
    follow_with,
    is_shared,
    nodes_of,
    operand,
    remove,
    set_constant,
)
from quantize_cli.numerics.masks import CONSTANT_MASK
from quantize_cli.numerics.tensors import Array


@dataclass(frozen=True)
class _ChannelAxis:
    """Where a layer's output has its channels. The axis counts from the end."""

    count: int
    axis: int
    rank: int | None


@dataclass(frozen=True)
class _Affine:
    """y = x * scale + shift, with a float64 value of each for every channel."""

    scale: Array
    shift: Array

    def then(self, other: _Affine) -> _Affine:
        return _Affine(self.scale * other.scale, self.shift * other.scale + other.shift)

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())


def fold_affine(model: ir.Model) -> None:
    build = Builder(model)
    with np.errstate(all="ignore"):  # results that are not finite are looked for, and refused
        for layer in nodes_of(model, "Conv", "ConvTranspose", "Gemm", "MatMul"):
            if (channels := _channels_of(layer)) is not None:
                _fold_followers(build, layer, channels)


def _channels_of(layer: ir.Node) -> _ChannelAxis | None:
    weight, bias = float_constant(layer.inputs[1]), input_at(layer, 2)
    if weight is None or weight.size == 0 or len(weight.shape) < 2:
        return None
    shape = weight.shape.numpy()
    if is_op(layer, "MatMul"):
        x_rank = rank(operand(layer, 0))
        known = x_rank and (max(x_rank, len(shape)) if x_rank > 1 else len(shape) - 1)
        return _ChannelAxis(shape[-1], -1, known or None)
    if is_op(layer, "ConvTranspose"):
        count = shape[1] * attribute(layer, "group", 1)
    else:
        count = shape[0] if is_op(layer, "Conv") or attribute(layer, "transB", 0) else shape[1]
    if bias is not None and (bias.const_value is None or bias.const_value.shape != (count,)):
        return None
    return _ChannelAxis(count, 1 - len(shape), len(shape))


def _fold_followers(build: Builder, layer: ir.Node, channels: _ChannelAxis) -> None:
    bias = constant(input_at(layer, 2))
    total = _Affine(
        np.ones(channels.count), np.zeros(channels.count) + (0 if bias is None else bias)
    )
    # A scaled copy of a tied matrix would cost more in size than the Mul does in time.
    may_scale = is_op(layer, "Conv", "ConvTranspose") or not is_shared(operand(layer, 1))
    followers: list[ir.Node] = []
    end = layer.outputs[0]
    while (reader := sole_reader(end)) and (step := _as_affine(reader, end, channels)):
        if step.scales and not may_scale:
            break
        followers.append(reader)
        total, end = total.then(step), reader.outputs[0]
    if not followers or _is_dense_layer_with_bias(layer, followers):
        return
    weight = _scaled_weight(layer, total.scale) if total.scales else None
    shift = total.shift.astype(np.float32)
    if not np.isfinite(shift).all() or (weight is not None and not np.isfinite(weight).all()):
        return
    build.replace(end, layer.outputs[0])
    for follower in reversed(followers):
        remove(follower)
    if weight is not None:
        set_constant(build, layer, 1, weight)
    if bias is not None or shift.any():
        _set_bias(build, layer, shift, followers)


def _is_dense_layer_with_bias(layer: ir.Node, followers: list[ir.Node]) -> bool:
    if not (is_op(layer, "MatMul") and len(followers) == 1 and is_op(followers[0], "Add")):
        return False
    return any(v is not None and v.is_initializer() and rank(v) == 1 for v in followers[0].inputs)


def _set_bias(build: Builder, layer: ir.Node, bias: Array, folded: list[ir.Node]) -> None:
    if not is_op(layer, "MatMul"):
        set_constant(build, layer, 2, bias)
        return
    values = build.before(layer).const(bias, f"{name_of(layer)}_bias")
    add = follow_with(build, layer, "Add", values)
    add.name = next((node.name for node in folded if is_op(node, "Add")), add.name)


def _scaled_weight(layer: ir.Node, scale: Array) -> Array:
    weight, scale = constant_operand(layer, 1), scale.astype(np.float32)
    if is_op(layer, "ConvTranspose"):  # its weight is [inputs, outputs of one group, ...]
        groups = attribute(layer, "group", 1)
        scale = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
    elif not (is_op(layer, "Conv") or attribute(layer, "transB", 0)):
        return np.asarray(weight * scale)
    return np.asarray(weight * scale.reshape(scale.shape + (1,) * (weight.ndim - scale.ndim)))


def _as_affine(node: ir.Node, x: ir.Value, channels: _ChannelAxis) -> _Affine | None:
    if is_op(node, "BatchNormalization"):
        return _batch_norm(node, channels)
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    x_is_first = node.inputs[0] is x
    values = _per_channel(node.inputs[1 if x_is_first else 0], channels)
    if values is None:
        return None
    ones, zeros = np.ones_like(values), np.zeros_like(values)
    if is_op(node, "Mul"):
        return _Affine(values, zeros)
    if is_op(node, "Div"):
        return _Affine(1 / values, zeros) if x_is_first else None
    if np.abs(values).max() >= CONSTANT_MASK:  # as a bias it would swamp the layer's range
        return None
    if is_op(node, "Sub"):
        return _Affine(ones, -values) if x_is_first else _Affine(-ones, values)
    return _Affine(ones, values)


def _per_channel(value: ir.Value | None, channels: _ChannelAxis) -> Array | None:
    """A constant as one number for each channel, if it broadcasts along every other axis."""
    tensor = float_constant(value)
    if tensor is None or len(tensor.shape) > (channels.rank or 1):
        return None
    shape = tensor.shape.numpy()
    along_channels = len(shape) >= -channels.axis and shape[channels.axis] == channels.count
    if tensor.size != (channels.count if along_channels else 1):
        return None
    return np.broadcast_to(tensor.numpy().ravel().astype(np.float64), channels.count)


def _batch_norm(node: ir.Node, channels: _ChannelAxis) -> _Affine | None:
    is_training = attribute(node, "training_mode", 0) or any(v.name for v in node.outputs[1:])
    if is_training or channels.rank is None or channels.rank + channels.axis != 1:
        return None
    known = (constant(value) for value in node.inputs[1:])
    vectors = [
        v.astype(np.float64) for v in known if v is not None and v.shape == (channels.count,)
    ]
    if len(vectors) != 4:
        return None
    gain, offset, mean, variance = vectors
    scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return _Affine(scale, offset - mean * scale)
