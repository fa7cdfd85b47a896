"""Moves a model with a Scan from opset 8 to 9, where onnx's converter loses the batch axis."""

import numpy as np
import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.graph.edit import Builder, name_of
from quantize_cli.graph.rewrite import nodes_of


def convert_batched_scans(model: ir.Model) -> None:
    if model.opset_imports[""] != 8 or not (scans := list(nodes_of(model, "Scan"))):
        return
    build = Builder(model)
    for node in scans:
        _scan_each_batch_entry(build, node)
    # The only other operators whose form changed in opset 9.
    for node in nodes_of(model, "BatchNormalization"):
        node.attributes.pop("spatial", None)
    for node in nodes_of(model, "Upsample"):
        scales = np.array(node.attributes.pop("scales").value, np.float32)
        node.resize_inputs(2)
        node.replace_input_with(1, build.before(node).const(scales))
    model.opset_imports[""] = 9


def _scan_each_batch_entry(build: Builder, node: ir.Node) -> None:
    """In opset 8, everything has a batch axis first. An outer Scan now walks along it."""
    lengths, *inputs = node.inputs
    if lengths is not None:
        raise InputError(
            f"Scan node {name_of(node)!r} takes sequence lengths, which no opset after 8 has. "
            "Export the model with opset 13 or later."
        )
    settings = {name: attr.value for name, attr in node.attributes.items()}
    if "directions" in settings:
        settings["scan_input_directions"] = settings.pop("directions")
    entries = [ir.Value(name=build.fresh("entry")) for _ in inputs]
    body = ir.Graph(entries, [], nodes=[], name="batch")
    inner = build.at_end(body).node("Scan", *entries, outputs=len(node.outputs), **settings)
    body.outputs.extend(inner.outputs)
    node.attributes.clear()
    node.attributes.add(ir.AttrGraph("body", body))
    node.attributes.add(ir.AttrInt64("num_scan_inputs", len(inputs)))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.resize_inputs(len(inputs))
