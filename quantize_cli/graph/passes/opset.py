"""Converts a model to a newer opset, and declares the oldest format that holds it."""

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from quantize_cli.errors import InputError
from quantize_cli.graph import protos, store
from quantize_cli.graph.maps import set_map_types_aside
from quantize_cli.graph.passes.adapters import finish_conversion, left_to_us
from quantize_cli.graph.passes.batched_scan import convert_batched_scans
from quantize_cli.graph.passes.constants import lift_constants
from quantize_cli.graph.passes.names import name_everything
from quantize_cli.graph.passes.retired import replace_retired_operators
from quantize_cli.graph.rewrite import nodes_of

_CONVERTER_ERRORS = (
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)
_IR_OF_NEWEST_TYPE = {16: 4, 20: 9, 22: 10, 23: 11, 24: 12, 26: 13}
"""For the last data type that each IR version added, by its number, that version."""


def raise_opset(model: ir.Model, opset: int) -> None:
    current = model.opset_imports.setdefault("", opset)
    replace_retired_operators(model)
    if current >= opset:
        return
    convert_batched_scans(model)
    model.graph = _converted(model, current, opset)
    name_everything(model)
    lift_constants(model)
    finish_conversion(model, current)


def lower_opset(model: ir.Model, opset: int) -> bool:
    """Where every operator is that old, or has a twin of onnxruntime's. Returns whether it did."""
    if (current := model.opset_imports[""]) <= opset:
        return False
    older = model.clone()
    for node in nodes_of(older, "RMSNormalization"):
        node.op_type = "SimplifiedLayerNormalization"
    try:
        model.graph = _converted(older, current, opset)
    except InputError:
        return False
    name_everything(model)
    declare_lowest_versions(model)
    return True


def _converted(model: ir.Model, current: int, opset: int) -> ir.Graph:
    proto = ir.to_proto(model)
    proto.ir_version = max(proto.ir_version, 4)
    protos.hide_operators(proto, also=left_to_us(current))
    try:
        converted = onnx.version_converter.convert_version(proto, opset)
    except _CONVERTER_ERRORS as error:
        raise _unconvertible(current, opset, str(error).rsplit("failed: ", 1)[-1]) from error
    if protos.opset_of(converted) != opset:
        raise _unconvertible(current, opset, "onnx's converter left it as it was")
    protos.reveal_operators(converted)
    set_map_types_aside(converted)
    graph = store.from_proto(converted).graph
    graph.doc_string = model.graph.doc_string
    graph.metadata_props.update(model.graph.metadata_props)
    for value, original in zip(graph.inputs, model.graph.inputs, strict=True):
        value.type, value.shape = original.type, original.shape
    return graph


def _unconvertible(current: int, opset: int, reason: str) -> InputError:
    return InputError(
        f"The model cannot be converted from opset {current} to {opset} ({reason.strip()}). "
        f"Export it with opset {opset} or later."
    )


def declare_lowest_versions(model: ir.Model) -> None:
    """Import only the domains in use, under the oldest IR version, so old runtimes load it too."""
    RemoveUnusedOpsetsPass()(model)
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    types = (v.dtype or 0 for graph in model.graphs() for v in graph.initializers.values())
    newest_type = max(types, default=0)
    for_types = (version for last, version in _IR_OF_NEWEST_TYPE.items() if newest_type <= last)
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True),
        next(for_types, model.ir_version),
    )
