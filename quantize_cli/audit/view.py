"""A copy of any tool's model with what an audit needs filled in: names, types and constants."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import PassError
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from quantize_cli.graph.edit import Builder, attribute, input_at
from quantize_cli.numerics.tensors import Array
from quantize_cli.runtime.kernels import constant_values

Q, DQ = "QuantizeLinear", "DequantizeLinear"

_RESULT_TYPES = {
    op_type: dtype
    for dtype, op_types in {
        ir.DataType.INT64: "Shape Size ArgMax ArgMin NonZero NonMaxSuppression",
        ir.DataType.BOOL: "Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf",
        ir.DataType.INT32: "MatMulInteger ConvInteger",
        ir.DataType.FLOAT: f"{DQ} MatMulIntegerToFloat QAttention GatherBlockQuantized",
    }.items()
    for op_type in op_types.split()
}


class View:
    def __init__(self, model: ir.Model) -> None:
        self.model = model.clone()
        # A model that these passes refuse is still worth describing as it stands.
        with contextlib.suppress(PassError, ValueError):
            InlinePass()(self.model)
        with contextlib.suppress(PassError, ValueError, ir.serde.SerdeError):
            ShapeInferencePass(check_type=False, strict_mode=False)(self.model)
        self.nodes = list(self.model.graph.all_nodes())
        self.constants = constant_values(self.model)
        self._name_nodes()
        for node in self.nodes:
            for value in node.outputs:
                if value.type is None and (dtype := _result_type(node, value)):
                    value.dtype = dtype

    def _name_nodes(self) -> None:
        builder, seen = Builder(self.model), {None, ""}
        for node in self.nodes:
            if node.name in seen:
                node.name = builder.fresh(node.name or node.op_type)
            seen.add(node.name)

    def of_type(self, *op_types: str) -> Iterator[ir.Node]:
        return (node for node in self.nodes if node.op_type in op_types)

    def on_activations(self, *op_types: str) -> Iterator[ir.Node]:
        return (node for node in self.of_type(*op_types) if node.inputs[0] not in self.constants)


def _result_type(node: ir.Node, value: ir.Value) -> ir.DataType | None:
    """Shape inference gives up at a contrib operator, and on everything after it."""
    if node.op_type in _RESULT_TYPES:
        return _RESULT_TYPES[node.op_type]
    if node.op_type == "Cast":
        return ir.DataType(attribute(node, "to", 0))
    if node.op_type == Q:
        declared = attribute(node, "output_dtype")
        return (
            ir.DataType(declared) if declared else dtype_of(input_at(node, 2)) or ir.DataType.UINT8
        )
    if node.op_type == "DynamicQuantizeLinear":
        return ir.DataType.FLOAT if value.index() == 1 else ir.DataType.UINT8
    return dtype_of(input_at(node, 1 if node.op_type == "Where" else 0))


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The contents of an initializer or a Constant node, seen through Identity."""
    while source := made_by(value, "Identity"):
        value = source.inputs[0]
    return None if value is None else ir.convenience.get_const_tensor(value)


def array_of(value: ir.Value | None) -> Array | None:
    tensor = tensor_of(value)
    return None if tensor is None else tensor.numpy()


def dtype_of(value: ir.Value | None) -> ir.DataType | None:
    tensor = tensor_of(value)
    if tensor is not None:
        return tensor.dtype
    return None if value is None else value.dtype


def is_float(value: ir.Value | None) -> bool:
    dtype = dtype_of(value)
    return dtype is not None and dtype.is_floating_point()


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The value's producer, if it has one of these types in any domain."""
    source = None if value is None else value.producer()
    return source if source is not None and source.op_type in op_types else None


def code_type(node: ir.Node) -> ir.DataType | None:
    """The type on the quantized side of a Q or DQ node."""
    return dtype_of(node.outputs[0] if node.op_type == Q else node.inputs[0])


def scale_count(scale: ir.Value | None) -> int:
    """How many scales there are; 1 where that is not known."""
    tensor = tensor_of(scale)
    return 1 if tensor is None else tensor.size
