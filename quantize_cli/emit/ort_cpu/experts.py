"""A mixture of experts in blocks, as onnxruntime's own QMoE."""

from dataclasses import replace

import onnx_ir as ir

from quantize_cli.emit.ort_cpu.matmul_nbits import block_scales
from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import input_at
from quantize_cli.numerics.packing import packed_rows, unpacked_rows
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import RoundedLayer

_THIRD_WEIGHT = (None,) * 3


def write_experts(writer: Writer, node: ir.Node, layer: Layer, numbers: RoundedLayer) -> None:
    """Each expert was rounded as one long row, whose blocks are those of its own rows."""
    inputs, zeros = list(node.inputs[:2]), []
    for weight, rounded in zip(layer.weights, numbers.weights, strict=True):
        by_row = *weight.shape[:2], -1
        scales = block_scales(writer, replace(rounded, scale=rounded.scale.reshape(by_row)))
        codes = writer.const(rounded.codes.numpy().reshape(by_row))
        inputs += codes, scales, input_at(node, weight.index + 1)
        if rounded.zero_point is not None:
            each = unpacked_rows(rounded.zero_point, 4)[:, : rounded.scale.shape[1]]
            rows = each.reshape(weight.shape[0] * weight.shape[1], -1)
            zeros.append(writer.const(packed_rows(rows, 4).reshape(by_row)))
    inputs += (*_THIRD_WEIGHT, *zeros) if zeros else ()
    node.op_type = "QMoE"
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    settings = {"expert_weight_bits": rounded.packed_bits, "block_size": rounded.block}
    node.attributes.update({name: ir.AttrInt64(name, x) for name, x in settings.items()})
