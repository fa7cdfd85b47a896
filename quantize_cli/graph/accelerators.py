"""Rewrites for targets that take fixed shapes only, and quantize every tensor."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.graph.edit import (
    Builder,
    attribute,
    constant,
    input_specs,
    is_op,
    name_of,
    remove_unused,
)
from quantize_cli.numerics.masks import CONSTANT_MASK, SOFT_MASK
from quantize_cli.numerics.tensors import Feed

_NOT_MASKING = ("Div", "Pow", "Clip", "Min")
_MAKES_NO_MASK = ("MatMul", "Gemm", "Conv", "Shape", "Size")


def with_shapes(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> ir.Model:
    """A copy whose inputs and outputs have these shapes."""
    pinned = model.clone()
    for value in (*pinned.graph.inputs, *pinned.graph.outputs):
        if name_of(value) in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])
    return pinned


def soften_masks(model: ir.Model, level: float = SOFT_MASK) -> None:
    """Replace -inf, the lowest float and their like in the constants that lead to a Softmax."""
    builder = Builder(model)
    pending = [node for node in model.graph.all_nodes() if is_op(node, "Softmax", "LogSoftmax")]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if is_op(node, "ConstantOfShape") and (fill := attribute(node, "value")) is not None:
            node.attributes["value"] = ir.AttrTensor(
                "value", ir.Tensor(_softened(fill.numpy(), level))
            )
        for index, value in enumerate(node.inputs):
            values, producer = constant(value), value and value.producer()
            if (
                values is not None
                and not is_op(node, *_NOT_MASKING)
                and (soft := _softened(values, level)) is not values
            ):
                node.replace_input_with(index, builder.before(node).const(soft))
            elif producer and producer not in seen and not is_op(producer, *_MAKES_NO_MASK):
                seen.add(producer)
                pending.append(producer)
    remove_unused(model)


def _softened(values: np.ndarray, level: float) -> np.ndarray:
    if values.dtype != np.float32 or not (np.abs(values) >= CONSTANT_MASK).any():
        return values
    # A mask may also be written as (mask - 1) x a huge positive number.
    hard = np.abs(values) >= CONSTANT_MASK
    return np.where(hard, np.copysign(np.float32(level), values), values)


def shapes_to_pin(
    model: ir.Model, feeds: Sequence[Feed], target: str
) -> dict[str, tuple[int, ...]]:
    """The one shape that each dynamic input has in all the feeds."""
    if flow := [n.op_type for n in model.graph if is_op(n, "If", "Loop", "Scan")]:
        raise InputError(
            f"--target {target} cannot run {flow[0]} nodes. "
            "Export the model without control flow, or use --target cpu."
        )
    fixed = {
        s.name
        for s in input_specs(model)
        if s.shape is not None and all(isinstance(d, int) for d in s.shape)
    }
    shapes = {name: values.shape for name, values in feeds[0].items() if name not in fixed}
    for feed in feeds if shapes else ():
        for name, shape in shapes.items():
            if feed[name].shape != shape:
                raise InputError(
                    f"--target {target} needs static shapes, but the samples of "
                    f"'{name}' differ: {shape} and {feed[name].shape}. Choose one with "
                    f"--input-shape {name}:{'x'.join(map(str, shape))}."
                )
    return shapes
