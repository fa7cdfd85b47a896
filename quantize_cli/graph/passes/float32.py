"""Makes a float16, bfloat16 or double model compute in float32, behind the same interface.

Quantization scales need float32's range, and the CPU has integer kernels for no other type.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, all_values, is_op
from quantize_cli.graph.passes.interface import hand_over_output
from quantize_cli.graph.rewrite import assign
from quantize_cli.graph.store import rewritten
from quantize_cli.numerics.tensors import Array

_FLOAT = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
_LARGEST = float(np.finfo(np.float32).max)


def compute_in_float32(model: ir.Model, keeps_interface: bool = True) -> None:
    types, ports = _types_to_replace(model), (*model.graph.inputs, *model.graph.outputs)
    interface = {v: v.type for v in ports if v.dtype in types and keeps_interface}
    if not all(isinstance(declared, ir.TensorType) for declared in interface.values()):
        return  # a sequence cannot be cast at the boundary
    if any(is_op(node, "BitCast") for graph in model.graphs() for node in graph):
        return
    for value in all_values(model):
        if value.const_value is not None and value.const_value.dtype in types:
            assign(value, rewritten(value.const_value, _widened))
        elif value.type is not None and value.dtype in types:
            value.type = _retyped(value.type)
    for graph in model.graphs():
        for node in graph:
            _retype_attributes(node, types)
    if interface:
        _cast_at_the_boundary(model, interface)


def _types_to_replace(model: ir.Model) -> set[ir.DataType]:
    """Doubles go only if weights are among them: elsewhere they are there for their precision."""
    types = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    if any(t is not None and t.dtype == ir.DataType.DOUBLE and _is_matrix(t) for t in tensors):
        types.add(ir.DataType.DOUBLE)
    return types


def _is_matrix(tensor: ir.TensorProtocol) -> bool:
    return sum(size > 1 for size in tensor.shape.numpy()) >= 2


def _widened(values: Array) -> Array:
    if values.dtype == np.float64:  # a finite mask must stay finite
        values = np.where(np.isinf(values), values, np.clip(values, -_LARGEST, _LARGEST))
    return np.asarray(values, np.float32)


def _retyped(declared: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        return type(declared)(_retyped(declared.elem_type))
    return ir.TensorType(_FLOAT)


def _retype_attributes(node: ir.Node, types: set[ir.DataType]) -> None:
    for name, attr in list(node.attributes.items()):
        if attr.type == ir.AttributeType.INT and name in _TYPE_ATTRIBUTES and attr.value in types:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif attr.type == ir.AttributeType.TENSOR and attr.value.dtype in types:
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(_widened(attr.value.numpy())))
        elif attr.type == ir.AttributeType.TYPE_PROTO and attr.value.type.dtype in types:
            retyped = ir.TypeAndShape(_retyped(attr.value.type), attr.value.shape)
            node.attributes[name] = ir.AttrTypeProto(name, retyped)


def _cast_at_the_boundary(
    model: ir.Model, interface: dict[ir.Value, ir.TypeProtocol | None]
) -> None:
    build, graph = Builder(model), model.graph
    for value, declared in interface.items():
        assert declared is not None
        if value.is_graph_input():
            value.type = declared
            if readers := list(value.uses()):
                widened = build.before(graph[0]).op("Cast", value, to=_FLOAT)
                widened.name = build.fresh(f"{value.name}_float32")
                for reader, index in readers:
                    reader.replace_input_with(index, widened)
        else:
            narrowed = build.at_end(graph).op("Cast", value, to=declared.dtype)
            hand_over_output(build, graph, value, narrowed)
            narrowed.type = declared
