"""Folds the Focus of YOLOv5, YOLOX and their relatives into the Conv that reads it.

Focus stacks the four pixels of every 2 x 2 square as channels, by strided Slices that copy one
value at a time. A Conv of twice the size and stride reads the same pixels where they are.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_op, sole_reader
from quantize_cli.graph.rewrite import (
    become_identity,
    constant_operand,
    float_constant,
    nodes_of,
    operand,
    set_constant,
)

_STEP, _ROWS, _COLUMNS = 2, 2, 3
_CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]
_TO_THE_END = 2**31 - 1


def fold_focus(model: ir.Model) -> None:
    """Needs known shapes."""
    build = Builder(model)
    for concat in nodes_of(model, "Concat"):
        conv = sole_reader(concat.outputs[0])
        if not (conv and _is_plain(conv) and attribute(concat, "axis") in (1, -3)):
            continue
        parts = [_corner_of(operand(concat, index)) for index in range(len(concat.inputs))]
        sources = {part and part[0] for part in parts}
        corners = [part[1] for part in parts if part]
        # With all four, the Concat itself shows that the picture's sides are even.
        if sorted(corners) == _CORNERS and len(sources) == 1 and (source := sources.pop()):
            _enlarge(build, conv, corners)
            # The tensor keeps its name, by which overrides and statistics may know it.
            become_identity(concat, source)
            concat.outputs[0].shape = source.shape


def _is_plain(conv: ir.Node) -> bool:
    weight = float_constant(conv.inputs[1]) if is_op(conv, "Conv") else None
    if weight is None or len(weight.shape) != 4 or attribute(conv, "group", 1) != 1:
        return False
    is_explicit = attribute(conv, "auto_pad", "NOTSET") == "NOTSET"
    return is_explicit and set(attribute(conv, "dilations", [1])) == {1}


def _corner_of(value: ir.Value) -> tuple[ir.Value, tuple[int, int]] | None:
    """The picture of which this is every second row and column, and the first of each."""
    offsets: dict[int, int] = {}
    while len(offsets) < 2 and (node := value.producer()) and is_op(node, "Slice"):
        value = operand(node, 0)
        listed = [constant(input_at(node, index)) for index in range(1, 5)]
        if any(x is None for x in listed):
            return None
        for start, end, axis, step in np.array(listed).T.tolist():
            size = value.shape[axis] if value.shape else None
            is_whole = end >= (size if isinstance(size, int) else _TO_THE_END)
            if step != _STEP or not is_whole or axis % 4 in offsets:
                return None
            offsets[axis % 4] = start
    is_corner = offsets.keys() == {_ROWS, _COLUMNS}
    return (value, (offsets[_ROWS], offsets[_COLUMNS])) if is_corner else None


def _enlarge(build: Builder, conv: ir.Node, corners: list[tuple[int, int]]) -> None:
    parts = np.split(constant_operand(conv, 1), len(corners), axis=1)
    outputs, inputs, height, width = parts[0].shape
    weights = np.zeros((outputs, inputs, _STEP * height, _STEP * width), np.float32)
    for (row, column), part in zip(corners, parts, strict=True):
        weights[:, :, row::_STEP, column::_STEP] = part
    set_constant(build, conv, 1, weights)
    conv.attributes.pop("kernel_shape", None)
    for name, default in (("strides", [1, 1]), ("pads", [0] * 4)):
        doubled = [_STEP * x for x in attribute(conv, name, default)]
        conv.attributes.add(ir.AttrInt64s(name, doubled))
