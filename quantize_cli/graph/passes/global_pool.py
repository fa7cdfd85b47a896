"""Writes a mean over all spatial axes as GlobalAveragePool, which has an integer kernel."""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_op, rank
from quantize_cli.graph.rewrite import follow_with, nodes_of, operand


def use_global_pools(model: ir.Model) -> None:
    build = Builder(model)
    for node in nodes_of(model, "ReduceMean"):
        if _is_spatial_mean(node) and not _is_part_of_a_norm(node):
            keepdims = attribute(node, "keepdims", 1)
            node.op_type = "GlobalAveragePool"
            node.resize_inputs(1)
            node.attributes.clear()
            if not keepdims:
                follow_with(build, node, "Flatten")


def _is_spatial_mean(node: ir.Node) -> bool:
    x = operand(node, 0)
    dims, axes = rank(x), attribute(node, "axes", constant(input_at(node, 1)))
    if dims is None or dims < 3 or axes is None or x.dtype != ir.DataType.FLOAT:
        return False
    if dims == 3 and not is_op(x.producer(), "Conv", "Relu"):
        return False  # more likely [batch, tokens, features] than a signal
    return sorted(np.ravel(axes) % dims) == list(range(2, dims))


def _is_part_of_a_norm(node: ir.Node) -> bool:
    """The mean and variance of a LayerNorm must stay as they are for the runtime to fuse it."""
    x, producer = operand(node, 0), operand(node, 0).producer()
    factors = producer.inputs if producer is not None and is_op(producer, "Mul") else ()
    is_variance = is_op(producer, "Pow") or len(set(factors)) == 1
    readers = node.outputs[0].consumers()
    return is_variance or any(is_op(reader, "Sub") and x in reader.inputs for reader in readers)
