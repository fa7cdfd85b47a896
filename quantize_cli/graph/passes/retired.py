"""Rewrites operators that newer opsets dropped, and that onnx's converter has no adapter for.

Each rewrite uses only operators that the model's present opset has.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute
from quantize_cli.graph.rewrite import nodes_of, operand, remove
from quantize_cli.numerics.tensors import Array

_TO_THE_END = np.iinfo(np.int64).max


def replace_retired_operators(model: ir.Model) -> None:
    opset = model.opset_imports[""]
    op_types = [op_type for op_type, (gone_in, _) in _REWRITES.items() if opset < gone_in]
    if not (nodes := list(nodes_of(model, *op_types))):
        return
    build = Builder(model)
    for node in nodes:
        result = _REWRITES[node.op_type][1](build.before(node), node, operand(node, 0))
        if result is not None:
            build.replace(node.outputs[0], result)
            remove(node)


def _like(x: ir.Value, values: object) -> Array:
    return np.array(values, (x.dtype or ir.DataType.FLOAT).numpy())


def _number(node: ir.Node, name: str, default: float = 1.0) -> Array:
    return _like(operand(node, 0), attribute(node, name, default))


def _affine(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return build.op("Add", build.op("Mul", x, _number(node, "alpha")), _number(node, "beta", 0))


def _scale(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return build.op("Mul", x, _number(node, "scale"))


def _image_scaler(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return build.op("Add", _scale(build, node, x), _number(node, "bias", 0).reshape(-1, 1, 1))


def _scaled_activation(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """alpha * f(beta * x)."""
    activation = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    inner = build.op(activation, build.op("Mul", x, _number(node, "beta")))
    return build.op("Mul", inner, _number(node, "alpha"))


def _crop(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    left, top, right, bottom = attribute(node, "border")
    ends = [-bottom or _TO_THE_END, -right or _TO_THE_END]
    if size := attribute(node, "scale"):
        ends = [top + size[0], left + size[1]]
    return build.op("Slice", x, starts=[top, left], ends=ends, axes=[2, 3])


def _batch_norm(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """With spatial=0 there are statistics for every position, not just every channel."""
    if attribute(node, "spatial", 1):
        return None
    _, gain, offset, mean, variance = node.inputs
    deviation = build.op("Sqrt", build.op("Add", variance, _number(node, "epsilon", 1e-5)))
    scaled = build.op("Mul", build.op("Sub", x, mean), build.op("Div", gain, deviation))
    return build.op("Add", scaled, offset)


def _group_norm(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Before opset 21 the scale and bias are per group, which makes each group an instance."""
    groups = build.op("Reshape", x, np.array([0, attribute(node, "num_groups"), -1], np.int64))
    epsilon = attribute(node, "epsilon", 1e-5)
    normalized = build.op("InstanceNormalization", groups, *node.inputs[1:], epsilon=epsilon)
    return build.op("Reshape", normalized, build.op("Shape", x))


def _resize(build: Builder, node: ir.Node, x: ir.Value) -> None:
    """TensorFlow's coordinates are the half-pixel ones plus 0.5, which the rounding can add."""
    rounding = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}.get(
        attribute(node, "nearest_mode", "round_prefer_floor")
    )
    is_tf = attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    if is_tf and rounding and attribute(node, "mode", "nearest") == "nearest":
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "half_pixel"))
        node.attributes.add(ir.AttrString("nearest_mode", rounding))


_REWRITES: dict[str, tuple[int, Callable[[Builder, ir.Node, ir.Value], ir.Value | None]]] = {
    # operator: (the opset in which it, or a form of it, went; what gives its result instead)
    "Affine": (10, _affine),
    "BatchNormalization": (9, _batch_norm),
    "Crop": (10, _crop),
    "GroupNormalization": (21, _group_norm),
    "ImageScaler": (10, _image_scaler),
    "ParametricSoftplus": (10, _scaled_activation),
    "Resize": (13, _resize),
    "Scale": (10, _scale),
    "ScaledTanh": (10, _scaled_activation),
}
