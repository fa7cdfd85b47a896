"""Repairs for the nodes that read or state the length of a tensor that has lost tokens.

Shape nodes go on reporting the original length, so masks and position tables are still built as
in the original model, and are cut to size where they meet the tokens.
"""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, is_op
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.tensors import Array
from quantize_cli.prune.probe import Probe

Length: TypeAlias = int | ir.Value
"""A fixed number of tokens, or a one-element tensor with that number."""


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def as_operand(length: Length) -> ir.Value | Array:
    return integers(length) if isinstance(length, int) else length


def size_of(builder: Builder, value: ir.Value, axis: int) -> ir.Value:
    # Not a Gather, whose result onnxruntime 1.24 mistakes for a scalar when it knows the size.
    return builder.op("Slice", builder.op("Shape", value), integers(axis), integers(axis + 1))


def positions(builder: Builder, length: Length) -> ir.Value:
    if isinstance(length, int):
        return builder.const(np.arange(length, dtype=np.int64))
    return builder.op("Range", np.int64(0), builder.op("Squeeze", length), np.int64(1))


def report_original(
    builder: Builder, shape: ir.Node, rank: int, lengths: Mapping[int, Length]
) -> None:
    """Make a Shape node's readers see these lengths, by axis of its input."""
    reported = range(rank)[attribute(shape, "start") : attribute(shape, "end")]
    changes = {reported.index(axis): size for axis, size in lengths.items() if axis in reported}
    if changes:
        builder.before(shape)
        real = builder.op("Shape", operand(shape, 0), **shape.attributes)
        builder.replace(shape.outputs[0], _overwritten(builder, real, len(reported), changes))


def resize(builder: Builder, node: ir.Node, probe: Probe, lengths: Mapping[int, Length]) -> None:
    """Give a node's outputs these lengths, by axis: in its target shape and in their types."""
    if is_op(node, "Reshape", "Expand"):
        target = operand(node, 1)
        target_dims, output_dims = probe.dims(target), probe.dims(node.outputs[0])
        assert target_dims and output_dims
        count = target_dims[0][0]
        # An Expand's target may be shorter than its output.
        missing = len(output_dims) - count
        changes = {axis - missing: size for axis, size in lengths.items() if axis >= missing}
        changes = {axis: size for axis, size in changes.items() if not _is_copied(node, axis)}
        node.replace_input_with(1, _overwritten(builder.before(node), target, count, changes))
    for value in node.outputs:
        declare(value, lengths)


def _is_copied(node: ir.Node, axis: int) -> bool:
    """Whether a Reshape's target takes this axis, and those before it, from its input."""
    target = constant(node.inputs[1])
    copies = is_op(node, "Reshape") and not attribute(node, "allowzero")
    return copies and target is not None and not target[: axis + 1].any()


def declare(value: ir.Value, lengths: Mapping[int, Length]) -> None:
    if value.shape is not None:
        dims = {
            axis: x if isinstance(x, int) else f"tokens_{x.name}" for axis, x in lengths.items()
        }
        value.shape = ir.Shape([dims.get(axis, dim) for axis, dim in enumerate(value.shape)])


def _overwritten(
    builder: Builder, sizes: ir.Value, count: int, changes: Mapping[int, Length]
) -> ir.Value:
    for index, length in changes.items():
        chosen, known = np.arange(count) == index, constant(sizes)
        if known is not None and isinstance(length, int):
            sizes = builder.const(np.where(chosen, length, known))
        else:
            sizes = builder.op("Where", chosen, as_operand(length), sizes)
    return sizes
