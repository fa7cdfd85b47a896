"""An LSTM as onnxruntime's own DynamicQuantizeLSTM, which finds its ranges at each step."""

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import RoundedLayer

_FLOAT_INPUTS = 8  # Those of an LSTM. A scale and a zero point for each weight follow them.


def write_integer_lstm(writer: Writer, node: ir.Node, layer: Layer, numbers: RoundedLayer) -> None:
    node.resize_inputs(_FLOAT_INPUTS + 4)
    for place, (weight, rounded) in enumerate(zip(layer.weights, numbers.weights, strict=True)):
        scale = np.broadcast_to(rounded.scale, weight.shape[:2]).copy()
        for index, values in {
            weight.index: np.ascontiguousarray(rounded.codes.numpy().swapaxes(1, 2)),
            _FLOAT_INPUTS + 2 * place: scale,
            _FLOAT_INPUTS + 2 * place + 1: np.zeros(scale.shape, np.int8),
        }.items():
            node.replace_input_with(index, writer.const(values))
    node.op_type = "DynamicQuantizeLSTM"
    node.attributes.pop("layout", None)  # The runtime takes only the default one anyway.
    writer.make_contrib(node)
