"""The weighted layers of a prepared graph."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import attribute, input_at, is_op, name_of, sole_reader
from quantize_cli.graph.rewrite import constant_operand, float_constant, nodes_of, operand
from quantize_cli.graph.store import fingerprint
from quantize_cli.numerics.patches import Window
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.branch_copies import first_copy
from quantize_cli.plan.operators import WEIGHTED, Family, Weighted

Kind: TypeAlias = Family | Literal["lstm", "other"]
"""An operator's family if the node is its plain form, and otherwise "other"."""

LEAST_EXPERT_BLOCK = 32
_LEAST_STORED = 1024
"""A smaller constant that no integer kernel would read is not worth its scales."""


@dataclass(frozen=True)
class Weight:
    """One constant input of a layer, and its layout as [groups, reduction, output channels]."""

    index: int
    tensor: ir.TensorProtocol
    axis: int
    shared: bool
    groups: int = 1
    convolves: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    @property
    def positions(self) -> int:
        return math.prod(self.shape[2:]) if self.convolves else 1

    @property
    def inputs(self) -> int:
        """Input channels, over all groups."""
        return self.tensor.size // self.shape[self.axis] // self.positions * self.groups

    def matrix(self) -> Array:
        """In the order in which kernels sum: by kernel position, then by input channel."""
        values = self.tensor.numpy()
        if not self.convolves:
            return np.moveaxis(values, self.axis, -1).reshape(1, -1, self.shape[self.axis])
        split = values.reshape(self.groups, -1, self.shape[1], self.positions)
        return split.transpose(0, 3, 2, 1).reshape(self.groups, -1, split.shape[1])

    def from_matrix(self, matrix: Array) -> Array:
        if not self.convolves:
            others = [size for axis, size in enumerate(self.shape) if axis != self.axis]
            return np.moveaxis(matrix.reshape(*others, -1), -1, self.axis)
        split = matrix.reshape(self.groups, self.positions, self.shape[1], -1)
        return split.transpose(0, 3, 2, 1).reshape(self.shape)


@dataclass(frozen=True)
class Bias:
    """A constant with one value for each output channel: the layer's own input, or an Add's."""

    node: str
    index: int
    tensor: ir.TensorProtocol


@dataclass(frozen=True)
class Layer:
    name: str
    op_type: str
    kind: Kind
    input: str
    weights: tuple[Weight, ...]
    bias: Bias | None = None
    window: Window | None = None
    follows: str | None = None
    """Its copy in another branch, if that comes first and has the same bias."""

    @property
    def weight(self) -> Weight:
        return self.weights[0]

    @property
    def parameters(self) -> int:
        return sum(weight.tensor.size for weight in self.weights)

    @property
    def is_product(self) -> bool:
        return self.kind in ("conv", "dense")

    @property
    def is_depthwise(self) -> bool:
        return self.kind == "conv" and self.weight.shape[:2] == (self.weight.groups, 1)

    @property
    def takes_bias(self) -> bool:
        """Whether a bias can be set at no cost in time."""
        return self.bias is not None or self.op_type in ("Conv", "Gemm")


def find_layers(model: ir.Model) -> dict[str, Layer]:
    found = (layer_of(node) for node in model.graph.all_nodes())
    layers = {layer.name: layer for layer in found if layer is not None}
    for node in nodes_of(model, "MatMul"):
        first = first_copy(operand(node, 1)) if node.name in layers else None
        if first is not None and first is not node and first.name in layers:
            layer, leader = layers[name_of(node)], layers[name_of(first)]
            if len({x.bias and fingerprint(x.bias.tensor) for x in (layer, leader)}) == 1:
                layers[layer.name] = replace(layer, follows=leader.name)
    return layers


def layer_of(node: ir.Node) -> Layer | None:
    row = WEIGHTED.get(node.op_type)
    if row is None or row.domain != node.domain:
        return None
    indices = [index for index in row.weights if _float_tensor(input_at(node, index), 2)]
    if not indices or all(x is None or x.const_value is not None for x in node.inputs):
        return None
    kind: Kind = row.family if row.plain and _is_plain(node, row, indices) else "other"
    kind = "lstm" if _is_plain_lstm(node, indices) else kind
    kind = "experts" if _has_expert_kernel(node, indices) else kind
    weights = tuple(_weight(node, index, row, kind) for index in indices)
    data = next(x for x in node.inputs if x is not None and x.const_value is None)
    layer = Layer(
        name_of(node),
        node.op_type,
        kind,
        name_of(data),
        weights,
        _bias(node, row, weights[0]) if kind != "other" or not row.plain else None,
        _window(node, weights[0].shape[2:]) if kind == "conv" else None,
    )
    worthwhile = layer.is_product or layer.parameters >= _LEAST_STORED or indices == [1]
    return layer if worthwhile else None


def _float_tensor(value: ir.Value | None, least_rank: int = 0) -> ir.TensorProtocol | None:
    tensor = float_constant(value)
    return (
        tensor if tensor is not None and tensor.size and len(tensor.shape) >= least_rank else None
    )


def _is_plain(node: ir.Node, row: Weighted, indices: list[int]) -> bool:
    """Whether the node is the simple form of its kind, which `prepare` makes where it can."""
    if indices != [row.weights[0]]:
        return False
    if row.family == "table":
        return bool(attribute(node, "axis", 0) == 0)
    bias = None if row.bias is None else input_at(node, row.bias)
    if bias is not None and (_float_tensor(bias) is None or len(bias.shape or ()) != 1):
        return False
    factors = attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)
    return factors == (1, 1, 0) and (row.family != "dense" or not _float_tensor(node.inputs[1], 3))


def _is_plain_lstm(node: ir.Node, indices: list[int]) -> bool:
    """Pair-safe weights are rounded in pairs of rows, which must not straddle two directions."""
    if not is_op(node, "LSTM") or indices != [1, 2]:
        return False
    shapes = (constant_operand(node, index).shape for index in indices)
    return all(shape[0] == 1 or shape[2] % 2 == 0 for shape in shapes)


def _has_expert_kernel(node: ir.Node, indices: list[int]) -> bool:
    """The CPU's QMoE takes only a gated MLP whose gate and input are interleaved in one weight."""
    is_gated = (
        attribute(node, "activation_type") == "swiglu" and attribute(node, "swiglu_fusion") == 1
    )
    if not (node.op_type == "MoE" and is_gated and indices == [2, 4]):
        return False
    shapes = (x.shape.numpy() for index in indices if (x := _float_tensor(node.inputs[index])))
    return all(shape[-1] % LEAST_EXPERT_BLOCK == 0 for shape in shapes)


def _weight(node: ir.Node, index: int, row: Weighted, kind: Kind) -> Weight:
    value = node.inputs[index]
    assert value is not None and value.const_value is not None
    on_left = index == 0 and row.plain and row.family == "dense"
    axis = -2 if on_left or attribute(node, "transB") else row.channel_axis
    peers = [reader for reader in value.consumers() if reader.op_type == node.op_type]
    return Weight(
        index,
        value.const_value,
        axis % len(value.const_value.shape),
        shared=len(peers) > 1 and first_copy(value) is None,
        groups=attribute(node, "group", 1) if kind == "conv" else 1,
        convolves=kind == "conv",
    )


def _bias(node: ir.Node, row: Weighted, weight: Weight) -> Bias | None:
    holder, index = node, row.bias
    if is_op(node, "MatMul"):
        reader = sole_reader(node.outputs[0])
        if reader is not None and is_op(reader, "Add"):
            holder, index = reader, int(reader.inputs[0] is node.outputs[0])
    tensor = None if index is None else _float_tensor(input_at(holder, index))
    if index is None or tensor is None:
        return None
    fits = holder is node or tensor.shape.numpy() == (weight.shape[weight.axis],)
    return Bias(name_of(holder), index, tensor) if fits else None


def _window(node: ir.Node, kernel: tuple[int, ...]) -> Window:
    ones = [1] * len(kernel)
    dilations = tuple(attribute(node, "dilations", ones))
    pads = attribute(node, "pads", [0] * 2 * len(kernel))
    if str(attribute(node, "auto_pad")).startswith("SAME"):
        # Near enough to sample typical patches.
        pads = [d * (k - 1) // 2 + 1 - k % 2 for d, k in zip(dilations, kernel, strict=True)] * 2
    return Window(kernel, tuple(attribute(node, "strides", ones)), dilations, tuple(pads))
