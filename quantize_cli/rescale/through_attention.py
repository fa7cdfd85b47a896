"""An attention's result is a weighted mean of its values, channel by channel.

So a scale or a shift of the result can be put on the values, and into the layer that makes them.
"""

import onnx_ir as ir

from quantize_cli.graph.attention import SWAP_HEADS, has_own_softmax, order_of, way_on
from quantize_cli.graph.edit import made_by
from quantize_cli.graph.rewrite import operand

_STEPS = ("Reshape", "Transpose", "MatMul", "Transpose", "Reshape")


def path_from_values(values: ir.Value) -> list[ir.Value] | None:
    """The tensors from [batch, tokens, width] values to the result, if nothing else reads them."""
    if not (nodes := way_on(values, *_STEPS)):
        return None
    _, swap, weighing, swap_back, _ = nodes
    path = [values, *(node.outputs[0] for node in nodes)]
    is_mean = order_of(swap) == order_of(swap_back) == SWAP_HEADS and has_own_softmax(weighing)
    is_seen = any(value.is_graph_output() for value in path[:-1])
    return path if is_mean and not is_seen and _splits_channels(values, path[1]) else None


def path_to_result(result: ir.Value) -> list[ir.Value] | None:
    """The same, found from its other end."""
    value = result
    for op_type in reversed(_STEPS):
        if (node := made_by(value, op_type)) is None:
            return None
        value = operand(node, int(op_type == "MatMul"))
    return path_from_values(value)


def _splits_channels(whole: ir.Value, heads: ir.Value) -> bool:
    match list(whole.shape or ()), list(heads.shape or ()):
        case [_, _, int(width)], [_, _, int(count), int(size)]:
            return width == count * size
    return False
