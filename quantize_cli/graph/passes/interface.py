"""Keeps what a model shows to its callers."""

import onnx_ir as ir

from quantize_cli.graph.edit import Builder


def copy_constant_outputs(model: ir.Model) -> None:
    """Have a node produce each output that is an initializer, which not every runtime allows."""
    constant = [(g, v) for g in model.graphs() for v in g.outputs if v.is_initializer()]
    if not constant:
        return
    build = Builder(model)
    for graph, value in dict.fromkeys(constant):
        copy = build.at_end(graph).op("Identity", value)
        hand_over_output(build, graph, value, copy)


def hand_over_output(build: Builder, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """Return `new` under the name of `old`, which keeps its readers inside the graph."""
    name, old.name = old.name, build.fresh(f"{old.name}_inner")
    new.name, new.type, new.shape = name, old.type, old.shape
    for index, output in enumerate(graph.outputs):
        if output is old:
            graph.outputs[index] = new


def restore_interface(model: ir.Model, source: ir.Model) -> None:
    """Declare the inputs and outputs exactly as the source does."""
    ours = (*model.graph.inputs, *model.graph.outputs)
    theirs = (*source.graph.inputs, *source.graph.outputs)
    for value, original in zip(ours, theirs, strict=True):
        value.name, value.doc_string = original.name, original.doc_string
        value.type = original.type or value.type
        value.shape = None if original.shape is None else original.shape.copy()
        value.metadata_props.clear()
        value.metadata_props.update(original.metadata_props)
