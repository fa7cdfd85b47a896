"""Works out the type and shape of every value afresh, trusting only the model's inputs."""

from collections.abc import Iterator
from typing import TypeAlias

import onnx
import onnx_ir as ir

from quantize_cli.graph import protos
from quantize_cli.graph.edit import values_by_name

Extent: TypeAlias = int | str | None

# onnxruntime's operators whose first output has the type and shape of their first input.
_LIKE_IDENTITY = frozenset(
    {
        "BiasGelu",
        "BiasSoftmax",
        "FastGelu",
        "Gelu",
        "LayerNormalization",
        "QuickGelu",
        "RotaryEmbedding",
        "SimplifiedLayerNormalization",
        "SkipLayerNormalization",
        "SkipSimplifiedLayerNormalization",
    }
)


def infer_shapes(model: ir.Model) -> None:
    """Needs names that are unique in the whole model."""
    forget_shapes(model)
    for value, inferred in _inferred_types(model, ir.to_proto(model)):
        if value.const_value is None and not _is_fed(value, model):
            _adopt(value, inferred)


def proven_sizes(model: ir.Model) -> dict[ir.Value, list[Extent]]:
    """Sizes whose symbols are equal only where the sizes are equal on every input."""
    forget_shapes(model)
    proto = ir.to_proto(model)
    # Nothing holds a model to its own symbols, and some exporters call every free axis "?".
    free = (d for x in proto.graph.input for d in x.type.tensor_type.shape.dim if d.dim_value <= 0)
    for number, dim in enumerate(free):
        dim.dim_param = f"free_{number}"
    for graph in protos.graphs(proto)[1:]:
        for info in graph.input:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    return {
        value: [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims]
        for value, inferred in _inferred_types(model, proto)
        if (dims := inferred.tensor_type.shape.dim)
    }


def _inferred_types(
    model: ir.Model, proto: onnx.ModelProto
) -> Iterator[tuple[ir.Value, onnx.TypeProto]]:
    _make_inferable(proto)
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return  # shapes only enable rewrites; whether the model is valid is the runtime's call
    values = values_by_name(model)
    for graph in protos.graphs(inferred):
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.name in values:
                yield values[info.name], info.type


def forget_shapes(model: ir.Model) -> None:
    """Drop what the file says about computed values: editing tools often leave it stale."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                value.type = ir.TensorType(tensor.dtype)
                value.shape = ir.Shape(tensor.shape.numpy())
        for node in graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.type = value.shape = None
                elif graph is model.graph:  # Scan and Loop need their bodies' output shapes
                    value.shape = None


def _is_fed(value: ir.Value, model: ir.Model) -> bool:
    return value.is_graph_input() and value.graph is model.graph


def _make_inferable(proto: onnx.ModelProto) -> None:
    opset = protos.opset_of(proto)
    for entry in proto.opset_import:
        if entry.domain == "" and entry.version == 13:
            entry.version = 14  # the same operators, but Reshape's inference follows Shape nodes
    for graph in protos.graphs(proto):
        for value in graph.input:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value < 0:  # some exporters' way to say "any size"
                    dim.ClearField("dim_value")
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for node in graph.node:
            if node.op_type in _LIKE_IDENTITY and _is_from_onnxruntime(node, opset):
                node.op_type, node.domain = "Identity", ""
                del node.input[1:], node.output[1:], node.attribute[:]


def _is_from_onnxruntime(node: onnx.NodeProto, opset: int) -> bool:
    if node.domain == "":
        return not onnx.defs.has(node.op_type, opset)
    return node.domain == "com.microsoft"


def _adopt(value: ir.Value, inferred: onnx.TypeProto) -> None:
    for dim in inferred.tensor_type.shape.dim:
        if dim.dim_param.startswith("unk__"):  # made up by the inference
            dim.ClearField("dim_param")
    if inferred.HasField("tensor_type") and not inferred.tensor_type.elem_type:
        return
    if inferred.WhichOneof("value") in ("tensor_type", "sequence_type", "optional_type"):
        try:
            value.type = ir.serde.deserialize_type_proto_for_type(inferred) or value.type
            shape = ir.serde.deserialize_type_proto_for_shape(inferred)
        except ir.serde.SerdeError:
            return  # a sequence of maps, which onnx-ir cannot describe
        if shape is not None:
            value.shape = shape
