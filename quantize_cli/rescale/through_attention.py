"""An attention's result is a weighted mean of its values, channel by channel.

So a scale or a shift of the result can be put on the values, and into the layer that makes them.
"""

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, is_op
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.attention import softmax_before

_SWAP_HEADS = [0, 2, 1, 3]
_STEPS = ("Reshape", "Transpose", "MatMul", "Transpose", "Reshape")


def path_from_values(values: ir.Value) -> list[ir.Value] | None:
    """The tensors from [batch, tokens, width] values to the result, if nothing else reads them."""
    path = [values]
    for op_type in _STEPS:
        readers = [node for node in path[-1].consumers() if not is_op(node, "Shape", "Size")]
        if len(readers) != 1 or path[-1].is_graph_output() or _data_of(readers[0]) is not path[-1]:
            return None
        if not _is_step(readers[0], op_type):
            return None
        path.append(readers[0].outputs[0])
    return path if _splits_channels(values, path[1]) else None


def path_to_result(result: ir.Value) -> list[ir.Value] | None:
    """The same, found from its other end."""
    value = result
    for op_type in reversed(_STEPS):
        node = value.producer()
        if node is None or not _is_step(node, op_type):
            return None
        value = operand(node, int(is_op(node, "MatMul")))
    return path_from_values(value)


def _data_of(node: ir.Node) -> ir.Value | None:
    return node.inputs[int(is_op(node, "MatMul"))]


def _is_step(node: ir.Node, op_type: str) -> bool:
    if op_type == "Transpose" and list(attribute(node, "perm", ())) != _SWAP_HEADS:
        return False
    return is_op(node, op_type) and (op_type != "MatMul" or softmax_before(node) is not None)


def _splits_channels(whole: ir.Value, heads: ir.Value) -> bool:
    match list(whole.shape or ()), list(heads.shape or ()):
        case [_, _, int(width)], [_, _, int(count), int(size)]:
            return width == count * size
    return False
