"""Carries map-typed outputs, which scikit-learn classifiers have and onnx-ir cannot describe.

Such an output goes untyped, for the runtime to infer, with its type in a note until it is saved.
"""

import onnx

from quantize_cli.errors import InputError
from quantize_cli.graph import protos

_NOTE = "quantize.declared_type"


def refuse_map_inputs(model: onnx.ModelProto, label: str) -> None:
    for value in model.graph.input:
        if _has_map(value.type):
            raise InputError(
                f"{label}: its input {value.name!r} is a map, and only tensors can be fed. "
                "Export the model with tensor inputs."
            )


def set_map_types_aside(model: onnx.ModelProto) -> None:
    for graph in protos.graphs(model):
        for value in (*graph.value_info, *graph.output):
            if _has_map(value.type):
                value.metadata_props.add(key=_NOTE, value=value.type.SerializeToString().hex())
                value.ClearField("type")


def restore_map_types(model: onnx.ModelProto) -> None:
    for value in (value for graph in protos.graphs(model) for value in graph.output):
        for note in [note for note in value.metadata_props if note.key == _NOTE]:
            value.type.ParseFromString(bytes.fromhex(note.value))
            value.metadata_props.remove(note)


def _has_map(declared: onnx.TypeProto) -> bool:
    if declared.HasField("sequence_type"):
        return _has_map(declared.sequence_type.elem_type)
    return declared.HasField("map_type")
