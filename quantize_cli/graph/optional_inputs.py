"""Inputs that have a default value, such as a LoRA adapter's weights.

No pass may take a default for a constant, so it waits in a note on its input until the model is run
or saved.
"""

import base64
import math
import re

import onnx
import onnx_ir as ir

_NOTE = "quantize.default_value"
_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)


def meant_to_be_fed(model: onnx.ModelProto) -> set[str]:
    """Of the initializers that are inputs too. Old exporters list every weight as an input."""
    if model.ir_version < 4:
        return set()
    sizes = {x.name: math.prod(x.dims) for x in model.graph.initializer}
    listed = [value for value in model.graph.input if value.name in sizes]
    marked = {x.name for x in listed if _ADAPTER.search(x.name) or _has_free_axis(x)}
    others = {value.name for value in listed} - marked
    lists_its_weights = 2 * sum(sizes[name] for name in others) >= sum(sizes.values())
    return marked if lists_its_weights else marked | others


def _has_free_axis(value: onnx.ValueInfoProto) -> bool:
    return any(not dim.HasField("dim_value") for dim in value.type.tensor_type.shape.dim)


def set_defaults_aside(model: ir.Model) -> None:
    for value in model.graph.inputs:
        if (default := value.const_value) is not None:
            proto = onnx.numpy_helper.from_array(default.numpy())
            value.metadata_props[_NOTE] = base64.b64encode(proto.SerializeToString()).decode()
            del model.graph.initializers[value.name or ""]
            value.const_value = None


def has_default(value: ir.Value) -> bool:
    return _NOTE in value.metadata_props


def restore_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    for value in model.graph.input:
        for note in [note for note in value.metadata_props if note.key == _NOTE]:
            default = model.graph.initializer.add()
            default.ParseFromString(base64.b64decode(note.value))
            default.name = value.name
            value.metadata_props.remove(note)
            model.ir_version = max(model.ir_version, 4)
    return model
