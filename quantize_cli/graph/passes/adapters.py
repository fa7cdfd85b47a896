"""Finishes the conversions that onnx's converter gets wrong, or makes slow."""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, rank
from quantize_cli.graph.passes.shapes import infer_shapes
from quantize_cli.graph.rewrite import assign, follow_with, nodes_of, operand

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def left_to_us(old_opset: int) -> tuple[str, ...]:
    """The operators that the converter must not touch."""
    return _SOFTMAXES if old_opset < 13 else ()


def finish_conversion(model: ir.Model, old_opset: int) -> None:
    if old_opset >= 13:
        return
    build = Builder(model)
    if old_opset < 10:
        for node in nodes_of(model, "DynamicSlice"):
            node.op_type = "Slice"
    infer_shapes(model)
    for node in nodes_of(model, *_SOFTMAXES):
        _keep_flattening(build, node)
    if old_opset < 11:
        for node in nodes_of(model, "Pad", "Clip"):
            _retype_scalars(node)
        for node in nodes_of(model, "Resize"):
            _keep_coordinates(node)
            _round_up_when_shrinking(build, node)


def _keep_flattening(build: Builder, node: ir.Node) -> None:
    """Before opset 13, a Softmax spans all axes from `axis` on. The converter flattens them even
    when there is only one, unless it happens to know the rank, and that breaks up attention."""
    x, axis = operand(node, 0), attribute(node, "axis", 1)
    if axis in (-1, (rank(x) or 0) - 1):
        node.attributes.add(ir.AttrInt64("axis", axis))
        return
    shape = build.before(node).op("Shape", x)
    node.replace_input_with(0, build.op("Flatten", x, axis=axis))
    node.attributes.add(ir.AttrInt64("axis", -1))
    follow_with(build, node, "Reshape", shape)


def _retype_scalars(node: ir.Node) -> None:
    """The converter turns float attributes into float32 inputs, whatever type the data has."""
    if (dtype := operand(node, 0).dtype) is None:
        return
    for value in node.inputs[2 if node.op_type == "Pad" else 1 :]:
        scalar = constant(value)
        if value is not None and scalar is not None and value.dtype != dtype:
            with np.errstate(over="ignore"):
                assign(value, scalar.astype(dtype.numpy()))


def _keep_coordinates(node: ir.Node) -> None:
    """Opset 11 changed Resize's defaults, and older converters leave the node to them."""
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    if attribute(node, "mode", "nearest") == "nearest":
        node.attributes.add(ir.AttrString("nearest_mode", "floor"))


def _round_up_when_shrinking(build: Builder, node: ir.Node) -> None:
    """In opset 10, onnxruntime rounds down along an axis that grows, and up along the others."""
    scales = constant(input_at(node, 2))
    if scales is None or (scales >= 1).all() or attribute(node, "mode", "nearest") != "nearest":
        return
    if (scales > 1).any():
        settings = {name: attr.value for name, attr in node.attributes.items()}
        roi = build.before(node).const(np.zeros(0, np.float32))
        grown = build.op("Resize", node.inputs[0], roi, np.maximum(scales, 1), **settings)
        node.replace_input_with(0, grown)
        node.replace_input_with(2, build.const(np.minimum(scales, 1)))
    node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
