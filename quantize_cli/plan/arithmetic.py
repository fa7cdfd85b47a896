"""Tells a product that computes positions or coordinates from a layer that was learned.

Such a product has few constants, so quantizing it saves nothing. Its input has a wide range in
which every step counts, such as pixels, or positions beyond those that calibration saw.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import constant, is_op, name_of
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.operators import WEIGHTED
from quantize_cli.plan.placement import row_of

_FEW_CONSTANTS = 64  # An 8 x 8 matrix. Anything this small is no faster in integers.
_COORDINATES = 4  # As many as a box, or a position in space and time, has.
_HAND_WRITTEN = 1024  # A larger matrix of round numbers is a layer of a binary network.


def arithmetic_reason(layer: Layer, node: ir.Node, is_only_kind: bool) -> str | None:
    """`is_only_kind` says that the model has no larger layer, so that small ones are its layers."""
    weight, family = layer.weight, WEIGHTED[layer.op_type].family
    outputs = weight.shape[weight.axis]
    if family == "table":
        narrow = layer.kind == "table" and weight.tensor.size <= _COORDINATES * outputs
        return "a table this narrow holds coordinates, and saves nothing" if narrow else None
    if (
        family in ("dense", "einsum")
        and min(weight.shape[-2:]) <= _COORDINATES
        and _gives_angles(node)
    ):
        return "it computes angles, which must stay exact"
    pointwise = family == "conv" and weight.positions == 1 and outputs <= _COORDINATES
    if is_only_kind or not (pointwise or family in ("dense", "einsum")):
        return None
    tiny = family != "conv" and (layer.parameters <= _FEW_CONSTANTS or weight.inputs == 1)
    if tiny or (layer.parameters <= _HAND_WRITTEN and _is_round(weight.tensor.numpy())):
        return "it is arithmetic on a few constants, not a learned layer"
    return None


def gives_coordinates(node: ir.Node, layers: Mapping[str, Layer]) -> bool:
    """Whether this is a last layer whose values the graph lays on a grid of places, as boxes."""
    later, waiting, on_grid = {node}, [node], False
    while waiting:
        for reader in {r for value in waiting.pop().outputs for r in value.consumers()} - later:
            layer = layers.get(name_of(reader))
            if layer is not None and layer.parameters > _FEW_CONSTANTS:
                return False
            offsets = map(constant, reader.inputs) if is_op(reader, "Add", "Sub") else ()
            on_grid |= any(x is not None and x.size > _FEW_CONSTANTS for x in offsets)
            later.add(reader)
            waiting.append(reader)
    return on_grid


def has_no_large_layer(layers: Iterable[Layer]) -> bool:
    return all(layer.parameters <= _HAND_WRITTEN // 4 for layer in layers)


def _is_round(values: Array) -> bool:
    return bool(np.all(values * 16 == np.rint(values * 16)))


def _gives_angles(node: ir.Node, steps: int = 8) -> bool:
    readers = [reader for value in node.outputs for reader in value.consumers()]
    passing = (
        x for x in readers if row_of(x).moves or is_op(x, "Concat", "Mul", "Div", "Add", "Cast")
    )
    direct = any(is_op(reader, "Sin", "Cos") for reader in readers)
    return direct or (steps > 0 and any(_gives_angles(reader, steps - 1) for reader in passing))
