"""Replaces calls to model-local functions by their bodies."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from quantize_cli.errors import InputError


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():
        # ONNX lets these differ only where the function's operators mean the same in both.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
        _copy_borrowed_results(function)
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    for node in (node for body in bodies for node in body.all_nodes()):
        if (called := model.functions.get(node.op_identifier())) is not None:
            _receive_every_result(node, called)
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError, ir.passes.PreconditionError) as error:
        raise InputError(
            f"The model's local functions cannot be inlined ({error}). Export it without them."
        ) from error
    model.functions.clear()


def _receive_every_result(call: ir.Node, function: ir.Function) -> None:
    """A call may omit a result that the node inside the function has to name."""
    call.resize_outputs(max(len(call.outputs), len(function.outputs)))
    for value in call.outputs:
        value.name = value.name or "unused"


def _copy_borrowed_results(function: ir.Function) -> None:
    """The inliner renames each result, even one that is an argument or is returned twice."""
    for index, value in enumerate(function.outputs):
        if value.producer() is None or value in function.outputs[:index]:
            copy = ir.node("Identity", [value])
            function.append(copy)
            function.outputs[index] = copy.outputs[0]
