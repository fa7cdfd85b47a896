"""An LSTM as onnxruntime's own DynamicQuantizeLSTM, which finds its ranges at each step."""

import numpy as np
import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import RoundedLayer

_FLOAT_INPUTS = 8  # Those of an LSTM. A scale and a zero point for each weight follow them.
_LENGTHS = 4
_BATCH_AXIS_OF_INPUT = {0: 1, _LENGTHS: 0, 5: 1, 6: 1}
_BATCH_AXIS_OF_OUTPUT = (2, 1, 1)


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
    shape = operand(node, 0).shape
    if shape is None or shape[1] != 1:
        _sample_by_sample(writer, node)


def _sample_by_sample(writer: Writer, lstm: ir.Node) -> None:
    """The kernel finds one range for its whole batch, so a Scan gives it one sample at a time."""
    axes = {i: axis for i, axis in _BATCH_AXIS_OF_INPUT.items() if lstm.inputs[i] is not None}
    results = {
        value: _BATCH_AXIS_OF_OUTPUT[i] for i, value in enumerate(lstm.outputs) if value.name
    }
    body = ir.Graph([], [], nodes=[], name=writer.fresh("sample"))
    scan = writer.before(lstm).node(
        "Scan",
        *(lstm.inputs[index] for index in axes),
        outputs=len(results),
        body=body,
        num_scan_inputs=len(axes),
        scan_input_axes=list(axes.values()),
        scan_output_axes=list(results.values()),
    )
    for old, new in zip(results, scan.outputs, strict=True):
        writer.replace(old, new)
        old.shape = None
    writer.at_end(body)
    for index, axis in axes.items():
        kind = ir.DataType.INT32 if index == _LENGTHS else ir.DataType.FLOAT
        body.inputs.append(ir.Value(name=writer.fresh("t"), type=ir.TensorType(kind)))
        lstm.replace_input_with(index, writer.op("Unsqueeze", body.inputs[-1], np.array([axis])))
    assert isinstance(lstm.graph, ir.Graph)
    lstm.graph.remove(lstm)
    body.append(lstm)
    for value, axis in results.items():
        body.outputs.append(writer.op("Squeeze", value, np.array([axis])))
        body.outputs[-1].type = ir.TensorType(ir.DataType.FLOAT)
