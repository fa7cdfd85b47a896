"""The sum that joins a branch to the residual stream, where the whole branch can be left out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, constant, is_op, name_of, sole_reader
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer
from quantize_cli.prune.probe import Probe


class Join(NamedTuple):
    node: str
    branch: int
    """Which of its inputs."""
    scale: Array | None
    """What the branch is multiplied by, for each channel."""


def join_after(node: ir.Node, layer: Layer, probe: Probe) -> Join | None:
    value, scale, width = node.outputs[0], None, layer.weight.shape[layer.weight.axis]
    while (reader := sole_reader(value)) is not None and len(reader.inputs) == 2:
        branch, dims = int(reader.inputs[1] is value), probe.dims(reader.outputs[0])
        other = operand(reader, 1 - branch)
        factors = constant(other) if is_op(reader, "Mul") and scale is None else None
        if not dims or dims[1 if layer.kind == "conv" else -1][0] != width:
            return None
        if layer.kind == "dense" and factors is not None and factors.shape[-1:] == (factors.size,):
            scale = factors.ravel()
        elif is_op(reader, "Add") and other.const_value is None:
            alike = probe.dims(other) == probe.dims(value)
            return Join(name_of(reader), branch, scale) if alike else None
        elif not (layer.bias and layer.bias.node == reader.name) and not (
            is_op(reader, "Reshape") and layer.kind == "dense"
        ):
            return None
        value = reader.outputs[0]
    return None


def bypass(
    build: Builder, nodes: Mapping[str, ir.Node], join: Join, layer: Layer, mean: Array
) -> None:
    """Puts the layer's mean output in the place of its whole branch."""
    values = np.asarray(mean if join.scale is None else mean * join.scale, np.float32)
    spread = values.reshape(-1, *[1] * (len(layer.weight.shape) - 2))
    nodes[join.node].replace_input_with(join.branch, build.before(nodes[join.node]).const(spread))
