"""Keeps a residual sum out of onnxruntime's SkipLayerNormalization.

In 1.32 that CPU kernel takes four to six times as long as an Add and a LayerNormalization apart;
in 1.24 it saves only a quarter. No fusion looks for a Sum, which is as fast as an Add.
"""

from collections.abc import Mapping

import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import is_op
from quantize_cli.plan.layers import Layer


def keep_residuals_apart(writer: Writer, layers: Mapping[str, Layer]) -> None:
    biases = {layer.bias.node for layer in layers.values() if layer.bias is not None}
    for name, node in writer.nodes.items():
        if is_op(node, "Add") and name not in biases and _is_normalized(node.outputs[0]):
            node.op_type = "Sum"


def _is_normalized(value: ir.Value) -> bool:
    """By the operator, or by the mean and difference that begin its older spelling."""
    if value.dtype is not None and not value.dtype.is_floating_point():
        return False  # Sum takes no integers.
    readers = {node.op_type for node in value.consumers()}
    return "LayerNormalization" in readers or {"ReduceMean", "Sub"} <= readers
