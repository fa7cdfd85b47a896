"""The searches behind the targets' rules. Each yields the nodes or inputs that break one."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantize_cli.audit.layers import StoredLayer, weighted_layers
from quantize_cli.audit.view import (
    DQ,
    Q,
    View,
    array_of,
    code_type,
    made_by,
    scale_count,
    tensor_of,
)
from quantize_cli.audit.weights import has_wrong_axis, may_saturate
from quantize_cli.graph.edit import attribute, input_at, is_op, sole_reader
from quantize_cli.numerics.weights import PAIR_LIMIT
from quantize_cli.plan.operators import NORMS, SAME_SCALE, WEIGHTED
from quantize_cli.plan.targets import Target

Offenders = Iterator[ir.Node | ir.Value]

_T = ir.DataType
_WITH_BIAS = tuple(op_type for op_type, row in WEIGHTED.items() if row.bias is not None)
_SIZED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress")


class Subject(View):
    """A model with its weighted layers, found once for all the rules of a target."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        super().__init__(model)
        self.target = target
        self.layers: dict[ir.Node, StoredLayer] = {
            layer.node: layer for layer in weighted_layers(self)
        }

    @property
    def is_quantized(self) -> bool:
        on_weights = any(
            x.is_quantized or x.weight_type == _T.FLOAT16 for x in self.layers.values()
        )
        return on_weights or any(True for _ in (*self.of_type(Q, DQ), *integer_operators(self)))


def saturating_weights(subject: Subject) -> Offenders:
    return (node for node, layer in subject.layers.items() if may_saturate(layer))


def saturating_weights_in_openvino(subject: Subject) -> Offenders:
    layers = subject.layers.items()
    return (node for node, layer in layers if may_saturate(layer, restart_pairs=True))


def wrong_axes(subject: Subject) -> Offenders:
    return (node for node, layer in subject.layers.items() if has_wrong_axis(layer))


def signed_activations(subject: Subject) -> Offenders:
    signed = (node for node in subject.on_activations(Q) if code_type(node) == _T.INT8)
    return (node for node in signed if not _is_held_pair_safe(node.outputs[0]))


def _is_held_pair_safe(codes: ir.Value) -> bool:
    """Codes that are clipped to half of their range may stand in a weight's place."""
    clip = sole_reader(codes)
    bounds = (
        [array_of(input_at(clip, i)) for i in (1, 2)] if clip and is_op(clip, "Clip") else [None]
    )
    return all(x is not None and abs(x.item()) <= PAIR_LIMIT // 2 for x in bounds)


def unsigned_activations(subject: Subject) -> Offenders:
    return (node for node in subject.on_activations(Q) if code_type(node) == _T.UINT8)


def types_outside_the_web(subject: Subject) -> Offenders:
    return (n for n in subject.on_activations(Q) if code_type(n) not in (_T.UINT8, _T.INT8))


def partial_blocks(subject: Subject) -> Offenders:
    for node in subject.of_type(DQ):
        codes, block = tensor_of(node.inputs[0]), attribute(node, "block_size")
        if codes is not None and block and codes.shape.numpy()[attribute(node, "axis", 1)] % block:
            yield node


def narrow_constants(subject: Subject) -> Offenders:
    narrow = (_T.INT8, _T.UINT8, _T.INT4, _T.UINT4, _T.FLOAT8E4M3FN)
    for node in subject.nodes:
        tensors = () if node.op_type in (Q, DQ) else map(tensor_of, node.inputs)
        if any(tensor is not None and tensor.dtype in narrow for tensor in tensors):
            yield node


def wide_activation_products(subject: Subject) -> Offenders:
    for node in subject.on_activations("MatMul"):
        sources = [made_by(value, DQ) for value in node.inputs if value not in subject.constants]
        if [source and code_type(source) for source in sources] == [_T.UINT16] * 2:
            yield node


def rescaled_copies(subject: Subject) -> Offenders:
    for node in subject.on_activations(*SAME_SCALE):
        before = made_by(node.inputs[0], DQ)
        for after in (x for x in node.outputs[0].consumers() if before and x.op_type == Q):
            pairs = ([array_of(input_at(x, i)) for x in (before, after) if x] for i in (1, 2))
            if any(np.any(first != second) for first, second in pairs):
                yield node


def quantized_activation_products(subject: Subject) -> Offenders:
    for node in subject.of_type("MatMul", "Gemm"):
        sources = [made_by(value, DQ) for value in node.inputs[:2]]
        in_8_bits = all(source and code_type(source) in (_T.UINT8, _T.INT8) for source in sources)
        if in_8_bits and node not in subject.layers:
            yield node


def integer_operators(subject: Subject) -> Offenders:
    for node in subject.nodes:
        row = WEIGHTED.get(node.op_type)
        weighted = row is not None and (row.integer or row.scale is not None)
        if weighted or node.op_type.startswith(("QLinear", "DynamicQuantize")):
            yield node


def computed_scales(subject: Subject) -> Offenders:
    for node in subject.of_type(Q, DQ):
        if any(value is not None and value not in subject.constants for value in node.inputs[1:]):
            yield node


def per_channel_activations(subject: Subject) -> Offenders:
    return (node for node in subject.on_activations(Q) if scale_count(input_at(node, 1)) > 1)


def types_outside_tensorrt(subject: Subject) -> Offenders:
    for node in subject.of_type(Q, DQ):
        allowed = [_T.INT8, _T.FLOAT8E4M3FN]
        if node.inputs[0] in subject.constants:
            # An int32 bias has a rule of its own.
            allowed = [_T.INT4] if attribute(node, "block_size") else [*allowed, _T.INT32]
        if code_type(node) not in allowed:
            yield node


def zero_points(subject: Subject) -> Offenders:
    for node in subject.of_type(Q, DQ):
        zero_point = array_of(input_at(node, 2))
        if zero_point is not None and zero_point.astype(np.float32).any():
            yield node


def quantized_biases(subject: Subject) -> Offenders:
    yield from (node for node in subject.of_type(*_WITH_BIAS) if made_by(input_at(node, 2), DQ))
    for node in subject.of_type("Add"):
        sources = (made_by(value, DQ) for value in node.inputs)
        if any(source and code_type(source) == _T.INT32 for source in sources):
            yield node


def misplaced_pairs(subject: Subject) -> Offenders:
    for node in subject.on_activations(DQ):
        value = node.outputs[0]
        wanted = all(_takes_quantized_input(reader, subject) for reader in value.consumers())
        if made_by(node.inputs[0], Q) and (value.is_graph_output() or not wanted):
            yield node


def _takes_quantized_input(reader: ir.Node, subject: Subject) -> bool:
    if reader.op_type != "Add":
        return reader in subject.layers or reader.op_type in ("MatMul", "Shape")
    if any(value in subject.constants for value in reader.inputs):
        return False
    # The branch that is not the residual must reach the Add in float, or the two do not fuse.
    sources = [made_by(value, DQ) for value in reader.inputs]
    pairs = [made_by(source.inputs[0], Q) if source else None for source in sources]
    raw = [pair.inputs[0] for pair in pairs if pair]
    return len(raw) < 2 or not any(value and value.producer() in subject.layers for value in raw)


def dynamic_shapes(subject: Subject) -> Offenders:
    for value in subject.model.graph.inputs:
        dims = [None] if value.shape is None else list(value.shape)
        if not (value.is_initializer() or all(isinstance(n, int) and n >= 0 for n in dims)):
            yield value
    yield from subject.on_activations(*_SIZED_BY_DATA)


def control_flow(subject: Subject) -> Offenders:
    return subject.of_type("If", "Loop", "Scan")


def types_outside_qnn(subject: Subject) -> Offenders:
    return (n for n in subject.on_activations(Q) if code_type(n) not in (_T.UINT8, _T.UINT16))


def narrow_ranges(subject: Subject) -> Offenders:
    least = subject.target.least_range
    for node in subject.on_activations(Q):
        scale, dtype = array_of(input_at(node, 1)), code_type(node)
        if scale is not None and scale.size and dtype is not None:
            span = float(scale.min()) * (2**dtype.bitwidth - 1)
            if span < least and not math.isclose(span, least, rel_tol=1e-5):
                yield node


def biases_outside_int32(subject: Subject) -> Offenders:
    for node in subject.of_type(*_WITH_BIAS, *NORMS):
        source = made_by(input_at(node, 2), DQ)
        if input_at(node, 2) in subject.constants and not (
            source and code_type(source) == _T.INT32
        ):
            yield node


def unfit_layer_norms(subject: Subject) -> Offenders:
    for node in subject.of_type("LayerNormalization"):
        gain = made_by(input_at(node, 1), DQ)
        if input_at(node, 2) is None or (gain and code_type(gain) in (_T.UINT16, _T.INT16)):
            yield node


def bare_factors(subject: Subject) -> Offenders:
    for node in subject.of_type("Mul", "Div"):
        codes = [dq.inputs[0] for x in node.inputs if (dq := made_by(x, DQ))]
        scalar = any((tensor := tensor_of(x)) is not None and not len(tensor.shape) for x in codes)
        if scalar and any((q := made_by(x, Q)) and made_by(q.inputs[0], "MatMul") for x in codes):
            yield node


def spelled_out_gelus(subject: Subject) -> Offenders:
    return subject.of_type("Erf")


def per_channel_matmuls(subject: Subject) -> Offenders:
    for node, layer in subject.layers.items():
        if node.op_type == "MatMul" and layer.granularity not in (None, "per tensor"):
            yield node


def free_16_bit_scales(subject: Subject) -> Offenders:
    for node in subject.on_activations(Q):
        source = made_by(node.inputs[0], *subject.target.fixed_16_bit)
        if source is None or code_type(node) != _T.UINT16:
            continue
        scale, zero_point = subject.target.fixed_16_bit[source.op_type]
        found = [array_of(input_at(node, index)) for index in (1, 2)]
        if any(
            np.any((0 if a is None else a) != b)
            for a, b in zip(found, (scale, zero_point), strict=True)
        ):
            yield source
