"""Removes nodes and attributes that do nothing at inference, but keep neighbours from fusing."""

import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_op
from quantize_cli.graph.rewrite import nodes_of, operand, remove


def remove_no_ops(model: ir.Model) -> None:
    build = Builder(model)
    for node in nodes_of(model, "Identity", "Dropout", "Cast"):
        if _passes_its_input_on(node):
            _bypass(build, node)
    for node in nodes_of(model, "AveragePool"):
        # onnxruntime's integer AveragePool refuses the attribute, whatever its value.
        if all(step == 1 for step in attribute(node, "dilations", ())):
            node.attributes.pop("dilations", None)


def resolve_cast_like(model: ir.Model) -> None:
    """CastLike reads an activation only for its type, which hides that its result is constant."""
    for node in nodes_of(model, "CastLike"):
        if (dtype := operand(node, 1).dtype) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", dtype)


def _passes_its_input_on(node: ir.Node) -> bool:
    if is_op(node, "Cast"):
        return bool(operand(node, 0).dtype == attribute(node, "to"))
    if any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        return False
    if (training := input_at(node, 2)) is None:
        return True
    flag = constant(training)
    return flag is not None and not flag.any()


def _bypass(build: Builder, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    producer = source.producer()
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
    elif producer is not None and producer.graph is node.graph and not source.is_graph_output():
        build.replace(result, source)
    else:
        return  # an output needs a producer of its own, in its own graph
    remove(node)
