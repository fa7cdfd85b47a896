"""Enlarges a picture of 8-bit codes by copying whole pixels.

Between integer convolutions onnxruntime keeps the channels last, and its Resize then copies one
value at a time. Expand copies all the channels of a pixel at once, ten times as fast. The two
Transposes written here cancel those of the convolutions.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import (
    Builder,
    attribute,
    constant,
    input_at,
    is_op,
    remove_unused,
    sole_reader,
)
from quantize_cli.graph.rewrite import nodes_of, operand

_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (grid, f"round_prefer_{tie}")
        for grid in ("half_pixel", "pytorch_half_pixel")
        for tie in ("floor", "ceil")
    ),
}
"""The grids and roundings with which a whole factor just repeats each pixel."""


def resize_by_copies(model: ir.Model) -> None:
    build = Builder(model)
    for resize in nodes_of(model, "Resize"):
        before, after = operand(resize, 0).producer(), sole_reader(resize.outputs[0])
        if before and after and _keeps_codes(before, after) and (factors := _factors(resize)):
            copied = _repeated(build.before(after), operand(before, 0), *factors)
            build.replace(after.outputs[0], copied)
    remove_unused(model)


def _keeps_codes(before: ir.Node, after: ir.Node) -> bool:
    if not (is_op(before, "DequantizeLinear") and is_op(after, "QuantizeLinear")):
        return False
    read, written = ([constant(x) for x in node.inputs[1:]] for node in (before, after))
    if any(x is None or x.ndim for x in (*read, *written)):
        return False
    return read == written and operand(before, -1).dtype == operand(after, -1).dtype


def _factors(resize: ir.Node) -> tuple[int, int] | None:
    grid = attribute(resize, "coordinate_transformation_mode", "half_pixel")
    repeats = (grid, attribute(resize, "nearest_mode", "round_prefer_floor")) in _REPEATING
    is_plain = not {"axes", "keep_aspect_ratio_policy"} & resize.attributes.keys()
    if not (repeats and is_plain and attribute(resize, "mode", "nearest") == "nearest"):
        return None
    scales, sizes = (constant(input_at(resize, index)) for index in (2, 3))
    shape = operand(resize, 0).shape
    if sizes is not None and sizes.size and shape is not None and shape.is_static():
        scales = sizes / np.array(shape.numpy())
    match [] if scales is None else scales.tolist():
        case [1, 1, down, across] if down % 1 == across % 1 == 0:
            return int(down), int(across)
    return None


def _repeated(build: Builder, codes: ir.Value, down: int, across: int) -> ir.Value:
    pixels = build.op("Transpose", codes, perm=[0, 2, 3, 1])
    shape = build.op("Mul", build.op("Shape", pixels), np.array([1, down, across, 1]))
    spread = build.op("Unsqueeze", pixels, np.array([2, 4]))
    copies = build.op("Expand", spread, np.array([1, 1, down, 1, across, 1]))
    return build.op("Transpose", build.op("Reshape", copies, shape), perm=[0, 3, 1, 2])
