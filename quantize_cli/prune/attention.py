"""The attentions that tokens can be pruned at, and the operands that may hide their keys."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from quantize_cli.graph.attention import SWAP_HEADS, AttentionNodes, attentions_in
from quantize_cli.graph.edit import Builder, attribute, input_at, is_op, remove_unused
from quantize_cli.graph.rewrite import operand
from quantize_cli.prune.lengths import integers
from quantize_cli.prune.probe import Probe

MASK_INPUT = 3
_WEIGHTS_OUTPUT = 3
_AFTER_SOFTMAX = 3

MaskKind = Literal["added", "subtracted", "shows", "hides"]


@dataclass(frozen=True)
class Mask:
    """An operand that may hide keys. Held by position, since pruning replaces the value."""

    node: ir.Node
    index: int
    kind: MaskKind

    @property
    def value(self) -> ir.Value:
        return operand(self.node, self.index)


@dataclass(frozen=True)
class Attention:
    product: ir.Node
    """The MatMul of the weights and the values, or an Attention operator."""
    scoring: ir.Node
    """The MatMul of the queries and the keys, or that same operator."""
    masks: tuple[Mask, ...]

    @property
    def context(self) -> ir.Value:
        return self.product.outputs[0]

    def likeness(self, builder: Builder, probe: Probe) -> ir.Value:
        """[batch, tokens, width]: the keys, with the heads side by side."""
        features, rank = operand(self.scoring, 1), len(probe.dims(self.context) or ())
        order = [0, 3, 1, 2] if is_op(self.scoring, "MatMul") else SWAP_HEADS
        if len(probe.dims(features) or ()) != rank:  # Its heads lie in the batch axis.
            features, order = self.context, SWAP_HEADS
        if rank == 4:
            by_token = builder.op("Transpose", features, perm=list(order))
            features = builder.op("Reshape", by_token, integers(0, 0, -1))
        return builder.op("Cast", features, to=ir.DataType.FLOAT)

    def expose_weights(self, name: str) -> ir.Value:
        """The attention weights. An Attention operator gains an output of this name for them."""
        node = self.product
        if is_op(node, "MatMul"):
            return operand(node, 0)
        if len(node.outputs) == 1:
            node.resize_outputs(_WEIGHTS_OUTPUT + 1)
            for skipped in node.outputs[1:]:
                skipped.name = ""
            node.outputs[_WEIGHTS_OUTPUT].name = name
            node.attributes.add(ir.AttrInt64("qk_matmul_output_mode", _AFTER_SOFTMAX))
        return node.outputs[_WEIGHTS_OUTPUT]


def find_attention(graph: ir.Graph) -> list[Attention]:
    """In the order of the graph."""
    plain = {x.softmax: _spelled_out(x) for x in attentions_in(graph)}
    found = (_fused(node) if is_op(node, "Attention") else plain.get(node) for node in graph)
    return [attention for attention in found if attention is not None]


def unflatten_softmax(model: ir.Model, probe: Probe) -> None:
    """Undo the Flatten and Reshape that opset conversion puts around a last-axis Softmax, which
    would hide the token axes."""
    builder = Builder(model)
    for node in list(model.graph):
        scores = _flattened_scores(node, probe)
        if scores is not None:
            builder.replace(node.outputs[0], builder.before(node).op("Softmax", scores, axis=-1))
    remove_unused(model)


def _flattened_scores(reshape: ir.Node, probe: Probe) -> ir.Value | None:
    softmax = operand(reshape, 0).producer() if is_op(reshape, "Reshape") else None
    if softmax is None or not is_op(softmax, "Softmax") or attribute(softmax, "axis", 1) % 2 == 0:
        return None
    flatten = operand(softmax, 0).producer()
    if flatten is None or not is_op(flatten, "Flatten"):
        return None
    scores = operand(flatten, 0)
    dims = probe.dims(scores)
    if not dims or dims != probe.dims(reshape.outputs[0]):
        return None
    return scores if attribute(flatten, "axis", 1) in (-1, len(dims) - 1) else None


def is_causal_operator(node: ir.Node) -> bool:
    return is_op(node, "Attention") and bool(attribute(node, "is_causal", 0))


def _fused(node: ir.Node) -> Attention | None:
    has_cache = any(value is not None for value in node.inputs[MASK_INPUT + 1 :])
    if has_cache or len(node.outputs) > 1:
        return None
    mask = input_at(node, MASK_INPUT)
    if mask is None:
        return Attention(node, node, ())
    kind: MaskKind = "shows" if mask.dtype == ir.DataType.BOOL else "added"
    return Attention(node, node, (Mask(node, MASK_INPUT, kind),))


def _spelled_out(found: AttentionNodes) -> Attention:
    masks = tuple(x for step in found.to_softmax for x in _mask_of(*step))
    return Attention(found.weighing, found.product, masks)


def _mask_of(node: ir.Node, scores: int) -> tuple[Mask, ...]:
    match node.op_type, scores:
        case "Add", _:
            return (Mask(node, 1 - scores, "added"),)
        case "Sub", 0:
            return (Mask(node, 1, "subtracted"),)
        case "Where", 1:
            return (Mask(node, 0, "shows"),)
        case "Where", 2:
            return (Mask(node, 0, "hides"),)
    return ()
