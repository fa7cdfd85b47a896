"""Checks that every value that a freshly parsed model reads is defined."""

from collections import ChainMap

import onnx

from quantize_cli.graph import protos


def check_wiring(model: onnx.ModelProto) -> bool:
    """Whether the nodes are in running order. Raises ValueError for an undefined value."""
    return _check(model.graph, ChainMap())


def _check(graph: onnx.GraphProto, outer: ChainMap[str, bool]) -> bool:
    """`outer` has the names in the enclosing graphs, and whether each is computed by now."""
    ready = {name: False for node in graph.node for name in node.output}
    ready.update((value.name, True) for value in graph.input)
    ready.update((tensor.name, True) for tensor in graph.initializer)
    ready.update((tensor.values.name, True) for tensor in graph.sparse_initializer)
    scope = outer.new_child(ready)
    for output in graph.output:
        if output.name not in scope:
            raise ValueError(f"nothing computes the output {output.name!r}")
        if output.name not in ready:
            _return_a_copy(graph, output, scope)
    in_order = True
    for node in graph.node:
        for name in filter(None, node.input):
            if name not in scope:
                raise ValueError(f"a {node.op_type} node reads {name!r}, which nothing defines")
            in_order &= scope[name]
        for body in protos.bodies(node):
            in_order &= _check(body, scope)
        ready.update(dict.fromkeys(node.output, True))
    return in_order


def _return_a_copy(
    graph: onnx.GraphProto, output: onnx.ValueInfoProto, scope: ChainMap[str, bool]
) -> None:
    """Neither onnxruntime nor onnx-ir lets a subgraph return an outer value directly."""
    name = output.name
    while name in scope:
        name += "_copy"
    graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
    output.name, scope[name] = name, False
