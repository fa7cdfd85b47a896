"""The element type of every tensor, past the operators at which onnx's own inference stops."""

import contextlib

import onnx
import onnx_ir as ir

from quantize_cli.graph import protos
from quantize_cli.graph.edit import values_by_name

_TYPED_LIKE = {"EmbedLayerNormalization": 2, "GatherBlockQuantized": 2, "MatMulIntegerToFloat": 2}
"""The input whose type an operator of onnxruntime's gives, where that is not its first."""
_ANY_SHAPE = "a shape that is not known"
"""The type must pass on without the shape, or inference would stop at the first clash."""


def tensor_types(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Needs names that are unique in the whole model."""
    proto, values = ir.to_proto(model), values_by_name(model)
    opset = protos.opset_of(proto)
    proto.graph.input.append(
        onnx.helper.make_tensor_value_info(_ANY_SHAPE, onnx.TensorProto.INT64, None)
    )
    for graph in protos.graphs(proto):
        del graph.value_info[:]
        for port in (*graph.input, *graph.output):
            if port.type.HasField("tensor_type"):
                port.type.tensor_type.ClearField("shape")
        nodes = [x for node in graph.node for x in _inferable(node, opset)]
        del graph.node[:]
        graph.node.extend(nodes)
    found = {x: x.const_value.dtype for x in values.values() if x.const_value is not None}
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(proto)
    for graph in protos.graphs(proto):
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.name in values and info.type.tensor_type.elem_type:
                found[values[info.name]] = ir.DataType(info.type.tensor_type.elem_type)
    return found


def _inferable(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    is_known = onnx.defs.has(node.op_type, opset) if node.domain == "" else False
    if is_known or node.domain == "ai.onnx.ml" or not node.input:
        return [node]
    like = node.input[_TYPED_LIKE.get(node.op_type, 0)]
    outputs = filter(None, node.output)
    return [onnx.helper.make_node("Reshape", [like, _ANY_SHAPE], [name]) for name in outputs]
