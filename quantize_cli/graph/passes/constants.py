"""Turns Constant nodes into initializers."""

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, is_op
from quantize_cli.graph.rewrite import become_constants
from quantize_cli.graph.store import stash
from quantize_cli.numerics.tensors import Array


def lift_constants(model: ir.Model) -> None:
    for graph in list(model.graphs()):
        for value in graph.initializers.values():
            if value.const_value is not None:  # a function's subgraph may bring large ones
                value.const_value = stash(value.const_value)
        for node in graph:
            if is_op(node, "Constant"):
                become_constants(node, [_value_of(node)])


def _value_of(node: ir.Node) -> Array | ir.TensorProtocol:
    """A copy, since naming a tensor that the source model shares would change that too."""
    tensor = attribute(node, "value") or ir.convenience.get_const_tensor(node.outputs[0])
    assert tensor is not None
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(
            tensor.numpy().ravel().tolist(), shape=ir.Shape(tensor.shape.numpy())
        )
    return tensor.numpy()
