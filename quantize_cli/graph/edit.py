"""Small helpers for reading and changing graphs."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.optional_inputs import has_default
from quantize_cli.graph.store import stash
from quantize_cli.numerics.tensors import Array, TensorSpec


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is a standard operator of one of these types."""
    return node is not None and node.domain == "" and node.op_type in op_types


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    tensor = None if value is None else value.const_value
    return None if tensor is None or tensor.size != 1 else float(tensor.numpy().item())


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads this value, in the value's own graph, if nothing else sees it."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def reached(
    starts: Iterable[ir.Node],
    near: Callable[[ir.Node], Iterable[ir.Node]],
    ends: Container[ir.Node] = (),
) -> set[ir.Node]:
    """The `starts` and all that `near` leads to: as far as the `ends`, and not through shapes."""
    found = {node for node in starts if not is_op(node, "Shape", "Size")}
    pending = list(found)
    while pending:
        fresh = {node for node in near(pending.pop()) if not is_op(node, "Shape", "Size")} - found
        found |= fresh
        pending += (node for node in fresh if node not in ends)
    return found


def computed_from(model: ir.Model, sources: Iterable[ir.Value]) -> frozenset[str]:
    """The nodes that these values reach, other than through their shapes."""
    bodies = ((node, body) for node in model.graph.all_nodes() for body in subgraphs(node))
    handed_out = {
        inner: outer
        for node, body in bodies
        for inner, outer in zip(reversed(body.outputs), reversed(node.outputs), strict=False)
    }

    def readers(values: Iterable[ir.Value]) -> list[ir.Node]:
        return [node for value in values for node in handed_out.get(value, value).consumers()]

    found = reached(readers(sources), lambda x: (*x.successors(), *readers(x.outputs)))
    return frozenset(map(name_of, found))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    return {value.name: value for value in all_values(model) if value.name}


def spec_of(value: ir.Value) -> TensorSpec:
    shape = None
    if value.shape is not None:
        shape = tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)
    dtype = np.dtype(object) if value.dtype is None else value.dtype.numpy()
    return TensorSpec(name_of(value), dtype, shape)


def input_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    """The inputs that have to be fed."""
    return tuple(spec_of(value) for value in model.graph.inputs if not has_default(value))


def weight_count(model: ir.Model) -> int:
    """At least 1."""
    tensors = (x.const_value for graph in model.graphs() for x in graph.initializers.values())
    return sum(tensor.size for tensor in tensors if tensor is not None) or 1


def remove_unused(model: ir.Model) -> None:
    """Drop the nodes and initializers that no output depends on."""
    for graph in reversed(list(model.graphs())):
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                inner = (n for body in subgraphs(node) for n in body.all_nodes())
                for dead in (*inner, node):
                    for index in range(len(dead.inputs)):
                        dead.replace_input_with(index, None)
                graph.remove(node)
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


class Builder:
    """Adds nodes and constants to a model, under short names that nothing else in it has."""

    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports.get("", 1)
        self._taken = {name_of(value) for value in all_values(model)}
        self._taken.update(name_of(node) for node in model.graph.all_nodes())
        self._counts: dict[str, int] = {}
        self._graph, self._imports = model.graph, model.opset_imports
        self._next: ir.Node | None = None
        self._last: ir.Node | None = None

    def before(self, node: ir.Node) -> Self:
        """Put the nodes that follow, in their order, in front of this one."""
        assert isinstance(node.graph, ir.Graph)
        self._graph, self._next, self._last = node.graph, node, None
        return self

    def after(self, node: ir.Node) -> Self:
        assert isinstance(node.graph, ir.Graph)
        self._graph, self._next, self._last = node.graph, None, node
        return self

    def at_end(self, graph: ir.Graph) -> Self:
        self._graph, self._next, self._last = graph, None, None
        return self

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def const(self, values: Array | np.generic | ir.TensorProtocol, hint: str = "c") -> ir.Value:
        tensor = stash(np.asarray(values) if isinstance(values, np.generic) else values)
        value = ir.Value(
            name=self.fresh(hint),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self._graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        *inputs: ir.Value | Array | np.generic | None,
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """A new node. Arrays among its inputs become initializers."""
        values = [x if x is None or isinstance(x, ir.Value) else self.const(x) for x in inputs]
        results = [ir.Value(name=self.fresh("t")) for _ in range(outputs)]
        node = ir.node(op_type, values, attributes, outputs=results, name=self.fresh("n"))
        if self._next is not None:
            self._graph.insert_before(self._next, node)
        elif self._last is not None:
            self._graph.insert_after(self._last, node)
            self._last = node
        else:
            self._graph.append(node)
        return node

    def op(
        self, op_type: str, *inputs: ir.Value | Array | np.generic | None, **attributes: Any
    ) -> ir.Value:
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def make_contrib(self, node: ir.Node) -> ir.Node:
        """Put a node into the domain of onnxruntime's own operators."""
        node.domain = "com.microsoft"
        self._imports.setdefault(node.domain, 1)
        return node

    def reduce(self, op_type: str, x: ir.Value, axis: int, keepdims: int = 1) -> ir.Value:
        """A reduction, whose axes became an input in opset 13 (ReduceSum) or 18 (the rest)."""
        if self.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, x, np.array([axis], np.int64), keepdims=keepdims)
        return self.op(op_type, x, axes=[axis], keepdims=keepdims)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give the name, type and readers of `old` to `new`. Nodes built to make `new` from `old`
        must be wired to it afterwards, or they too would read `new`."""
        name, old.name = old.name, self.fresh("t")
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def intercept(self, value: ir.Value, change: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Put the nodes that `change` builds between a value and all its readers."""
        readers = set(value.uses())
        changed = change(value)
        added = [use for use in value.uses() if use not in readers]
        self.replace(value, changed)
        for node, index in added:
            node.replace_input_with(index, value)
        return changed
