"""The only writer of QuantizeLinear and DequantizeLinear."""

from collections.abc import Mapping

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
from quantize_cli.graph.edit import remove_unused
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.attention import find_attentions
from quantize_cli.plan.layers import Layer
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
    return model
