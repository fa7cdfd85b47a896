"""The only writer of QuantizeLinear and DequantizeLinear."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.emit.activations import write_activations
from quantize_cli.emit.layers import write_layers
from quantize_cli.emit.ort_cpu.attention_layout import put_tokens_first
from quantize_cli.emit.ort_cpu.fused_attention import write_fused_attention
from quantize_cli.emit.ort_cpu.fusion_barriers import add_fusion_barriers
from quantize_cli.emit.ort_cpu.hard_activations import write_hard_activations
from quantize_cli.emit.ort_cpu.key_bias import key_biases
from quantize_cli.emit.ort_cpu.residuals import keep_residuals_apart
from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import constant, name_of, remove_unused
from quantize_cli.graph.rewrite import operand
from quantize_cli.graph.store import StoredTensor
from quantize_cli.plan.attention import find_attentions
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.operators import WEIGHTED
from quantize_cli.plan.types import Plan, RoundedLayer


def emit(
    original: ir.Model,
    layers: Mapping[str, Layer],
    plan: Plan,
    ranges: Ranges,
    rounded: Mapping[str, RoundedLayer],
) -> ir.Model:
    """A quantized copy. Nothing that is passed in changes."""
    model = original.clone()
    writer = Writer(model, plan, ranges)
    for_onnxruntime = ranges.format.target.provider is None and ranges.format.simulated_bits is None
    attentions = find_attentions(model) if for_onnxruntime else {}
    write_activations(writer)
    for name, fused in plan.fused.items():
        write_fused_attention(writer, attentions[name], fused, layers, rounded)
    absorbed = {name for fused in plan.fused.values() for name in fused.layers}
    layers = {name: layer for name, layer in layers.items() if name not in absorbed}
    rounded = {name: numbers for name, numbers in rounded.items() if name not in absorbed}
    unneeded = []
    if for_onnxruntime:
        unneeded = key_biases(writer, attentions.values(), layers)
        write_hard_activations(writer)
        put_tokens_first(writer, layers)
    write_layers(writer, layers, rounded)
    for add, index in unneeded:
        add.outputs[0].replace_all_uses_with(operand(add, 1 - index))
    if for_onnxruntime:
        add_fusion_barriers(writer)
        if any(choice.spec.is_integer for choice in plan.choices.values()):
            keep_residuals_apart(writer, layers)
    remove_unused(model)
    if ranges.format.own_operators and ranges.format.precision.blocks:
        _halve_exact_constants(writer, model)
    return model


def _halve_exact_constants(writer: Writer, model: ir.Model) -> None:
    """Such as the rotary angles of a float16 export. The runtime widens them as it loads."""
    floats = (x for x in model.graph.initializers.values() if x.dtype == ir.DataType.FLOAT)
    for value in [x for x in floats if isinstance(x.const_value, StoredTensor)]:
        if all(x.op_type not in WEIGHTED for x in value.consumers()) and not value.is_graph_input():
            exact = constant(value)
            assert exact is not None
            with np.errstate(over="ignore"):
                halved = exact.astype(np.float16)
            if np.array_equal(halved, exact):
                widened = writer.before(model.graph[0]).to_float(writer.const(halved))
                value.replace_all_uses_with(widened)
                del model.graph.initializers[name_of(value)]
