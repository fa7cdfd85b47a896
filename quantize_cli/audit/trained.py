"""Models that were trained with fake quantization, whose scales are kept as they are."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.audit.inspection import describe_layer
from quantize_cli.audit.layers import weighted_layers
from quantize_cli.audit.view import DQ, Q, View, made_by
from quantize_cli.audit.weights import may_saturate
from quantize_cli.graph.edit import Builder, constant, input_at, name_of, remove_unused
from quantize_cli.graph.rewrite import constant_operand
from quantize_cli.result import LayerReport
from quantize_cli.runtime.kernels import Kernel, constant_values


def fake_quantized_weights(model: ir.Model) -> int:
    """How many float constants go through a QuantizeLinear."""
    quantizers = [node for node in model.graph.all_nodes() if node.op_type == Q]
    fixed = constant_values(model) if quantizers else set()
    return sum(node.inputs[0] in fixed for node in quantizers)


def unsign_saturating_weights(model: ir.Model) -> None:
    """Store as uint8, with the same scales, the weights that would overflow x86's int8 kernels."""
    risky = {x.node.name for x in weighted_layers(View(model)) if may_saturate(x)}
    builder = Builder(model)
    for node in [node for node in model.graph.all_nodes() if node.name in risky]:
        weight = node.inputs[1]
        while (step := made_by(weight, "Transpose", "Reshape")) is not None:
            weight = step.inputs[0]
        dequantize = made_by(weight, DQ)
        codes = None if dequantize is None else constant(dequantize.inputs[0])
        if dequantize is None or codes is None or codes.dtype != np.int8:
            continue
        zero = constant(input_at(dequantize, 2))
        zero = np.zeros(constant_operand(dequantize, 1).shape) if zero is None else zero
        dequantize.resize_inputs(3)
        for index, signed in ((0, codes), (2, zero)):
            unsigned = np.asarray(signed.astype(np.int16) + 128).astype(np.uint8)
            dequantize.replace_input_with(index, builder.before(dequantize).const(unsigned))
    remove_unused(model)


def trained_layers(model: ir.Model, kernels: Mapping[str, Kernel]) -> Iterator[LayerReport]:
    """The layers of a prepared model that already have integer weights."""
    for layer in weighted_layers(View(model)):
        if layer.is_quantized:
            yield describe_layer(layer, kernels.get(name_of(layer.node))).as_report()
