"""Edits that several passes of `prepare` make."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, constant, input_at, is_op, name_of
from quantize_cli.graph.store import stash
from quantize_cli.numerics.tensors import Array


def nodes_of(model: ir.Model, *op_types: str) -> Iterator[ir.Node]:
    """The standard nodes of these types, at any depth, passing over any removed meanwhile."""
    found = [node for graph in model.graphs() for node in graph if is_op(node, *op_types)]
    return (node for node in found if node.graph is not None)


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def constant_operand(node: ir.Node, index: int) -> Array:
    """An input that is known to be a constant."""
    values = constant(node.inputs[index])
    assert values is not None
    return values


def float_constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The float32 tensor behind a value, not yet read."""
    tensor = None if value is None else value.const_value
    return tensor if tensor is not None and tensor.dtype == ir.DataType.FLOAT else None


def is_shared(value: ir.Value) -> bool:
    return len(value.uses()) > 1 or value.is_graph_output()


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def assign(value: ir.Value, values: Array | ir.TensorProtocol) -> None:
    """Point a value at a new tensor. Types and tensors are shared with the source model, so they
    are replaced and never changed."""
    value.const_value = tensor = stash(values)
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def set_constant(build: Builder, node: ir.Node, index: int, values: Array) -> None:
    """Give one node a new float32 input. Other readers of the old one keep it."""
    old, values = input_at(node, index), np.asarray(values, np.float32)
    if old is not None and old.is_initializer() and not is_shared(old):
        assign(old, values)
        return
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    hint = f"{name_of(node)}_bias" if old is None else name_of(old)
    node.replace_input_with(index, build.before(node).const(values, hint))


def become(node: ir.Node, op_type: str, *inputs: ir.Value) -> None:
    """Change a node in place, so that its output keeps its name. Its attributes stay."""
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def become_identity(node: ir.Node, source: ir.Value) -> None:
    become(node, "Identity", source)
    node.attributes.clear()


def become_constants(node: ir.Node, results: Sequence[Array | ir.TensorProtocol]) -> None:
    """Replace a node by initializers with the names of its outputs."""
    graph = node.graph
    assert isinstance(graph, ir.Graph)
    for old, result in zip(node.outputs, results, strict=True):
        new = ir.Value(name=old.name)
        assign(new, result)
        graph.register_initializer(new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    remove(node)


def follow_with(
    build: Builder, node: ir.Node, op_type: str, *inputs: ir.Value | Array, **attributes: object
) -> ir.Node:
    """Pass a node's result through a new node, whose output takes over its name and readers."""
    old = node.outputs[0]
    added = build.after(node).node(op_type, None, *inputs, outputs=1, **attributes)
    added.name = build.fresh(f"{name_of(node)}_{op_type}")
    build.replace(old, added.outputs[0])
    added.replace_input_with(0, old)
    old.shape = None
    return added


def multiply_result(build: Builder, node: ir.Node, factors: Array) -> None:
    """For all its readers."""
    build.after(node).intercept(node.outputs[0], lambda y: build.op("Mul", y, factors))


def swap_last_axes(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def move_initializer(value: ir.Value, graph: ir.Graph) -> None:
    assert isinstance(value.graph, ir.Graph)
    if value.graph is not graph:
        del value.graph.initializers[name_of(value)]
        graph.register_initializer(value)
