"""The biases that can shift a dense layer's input, so that no node has to."""

from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.graph.edit import input_at, is_op, sole_reader
from quantize_cli.graph.rewrite import float_constant, operand
from quantize_cli.rescale.group import ChannelGroup
from quantize_cli.rescale.through_attention import path_to_result

_ADDENDS = {"Add": (0, 1), "LayerNormalization": (2,)}


class ShiftSite(NamedTuple):
    node: ir.Node
    place: int
    sign: int


def shift_sites(group: ChannelGroup) -> list[ShiftSite]:
    """The bias that the readers' input ends in, and one to undo it in each residual sum."""
    inputs = {operand(reader, 0) for reader in group.readers}
    if len(inputs) != 1:
        return []
    path = [*inputs]
    while (made_by := path[-1].producer()) and is_op(made_by, "Reshape"):
        earlier = path_to_result(path[-1]) or [operand(made_by, 0), path[-1]]
        path += earlier[-2::-1]
    first = _bias_of(path[-1], group.channels, -1)
    if first is None or any(value.is_graph_output() for value in path):
        return []
    passing = {value.producer() for value in path}
    undoing = [
        None if group.folds else _undoing(node, value, group.channels)
        for value in path
        for node in value.consumers()
        if not (node in passing or node in group.readers or is_op(node, "Shape", "Size"))
    ]
    return [] if None in undoing else [first, *filter(None, undoing)]


def _undoing(residual: ir.Node, shifted: ir.Value, channels: int) -> ShiftSite | None:
    if not is_op(residual, "Add") or _width(shifted) != channels:
        return None
    branch = operand(residual, int(residual.inputs[0] is shifted))
    return _bias_of(branch, channels, 1) if sole_reader(branch) and branch is not shifted else None


def _bias_of(value: ir.Value, channels: int, sign: int) -> ShiftSite | None:
    node = value.producer()
    for index in _ADDENDS.get(node.op_type, ()) if node and node.domain == "" else ():
        bias = float_constant(input_at(node, index)) if node else None
        if node and bias is not None and bias.size == channels == _width(operand(node, index)):
            return ShiftSite(node, index, sign)
    return None


def _width(value: ir.Value) -> object:
    return value.shape[-1] if value.shape else None
