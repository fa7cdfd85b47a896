"""Moves the weights of a freshly parsed model into the store, leaving a small protobuf."""

import math
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from quantize_cli.graph import protos, store
from quantize_cli.graph.external import ExternalData


def unpack(model: onnx.ModelProto, external: ExternalData) -> ir.Model:
    """The same model, holding on to no part of `model`, which is spoiled.

    Raises ValueError for a malformed tensor.
    """
    _densify(model, external)
    for tensor in filter(protos.is_external, protos.tensors(model)):
        external.locate(tensor, _nbytes(tensor))  # fail before gigabytes are copied
    stored: list[store.StoredTensor] = []
    for graph in protos.graphs(model):
        stored += [_store(t, external) for t in graph.initializer if _is_large(t)]
        stored += _store_large_constants(graph, external)
    ours = {str(tensor.location) for tensor in stored}
    for tensor in protos.tensors(model):
        if protos.external_entries(tensor).get("location") not in ours:
            _embed(tensor, external)
    # Protobuf frees memory only with a whole message, so the weights go only with a new one.
    return store.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))


def _nbytes(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.UNDEFINED or min(tensor.dims, default=0) < 0:
        raise ValueError(f"tensor {tensor.name!r} has no valid type or shape")
    if tensor.data_type == onnx.TensorProto.STRING:
        return 0
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _is_large(tensor: onnx.TensorProto) -> bool:
    return _nbytes(tensor) >= store.INLINE_BYTES


def _chunks(tensor: onnx.TensorProto, external: ExternalData) -> Iterable[bytes]:
    size = _nbytes(tensor)
    if protos.is_external(tensor):
        return external.read(tensor, size)
    data = tensor.raw_data or ir.serde.TensorProtoTensor(tensor).tobytes()
    if len(data) != size:
        raise ValueError(f"tensor {tensor.name!r} has {len(data)} bytes, and needs {size}")
    return [data]


def _store(tensor: onnx.TensorProto, external: ExternalData) -> store.StoredTensor:
    def write(file: BinaryIO) -> None:
        file.writelines(_chunks(tensor, external))

    stored = store.StoredTensor(ir.DataType(tensor.data_type), ir.Shape(tensor.dims), write)
    protos.point_at(tensor, str(stored.location), 0, stored.nbytes)
    return stored


def _embed(tensor: onnx.TensorProto, external: ExternalData) -> None:
    if tensor.data_type != onnx.TensorProto.STRING:
        protos.embed(tensor, b"".join(_chunks(tensor, external)))


def _store_large_constants(
    graph: onnx.GraphProto, external: ExternalData
) -> list[store.StoredTensor]:
    """Large Constant nodes become initializers, since only those can be stored."""
    stored, lifted = [], []
    for index, node in enumerate(graph.node):
        if node.op_type != "Constant" or node.domain not in protos.STANDARD_DOMAINS:
            continue
        for attribute in node.attribute:
            if attribute.name == "value_floats":
                attribute.t.CopyFrom(numpy_helper.from_array(np.array(attribute.floats, "f4")))
                _retype_as_tensor(attribute)
            if attribute.HasField("t") and _is_large(attribute.t):
                attribute.t.name = node.output[0]
                stored.append(_store(attribute.t, external))
                graph.initializer.append(attribute.t)
                lifted.append(index)
    for index in reversed(lifted):
        del graph.node[index]
    return stored


def _densify(model: onnx.ModelProto, external: ExternalData) -> None:
    graphs = protos.graphs(model) + protos.graphs_in_functions(model)
    for graph in graphs:
        graph.initializer.extend(_dense(s, external) for s in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for body in [g.node for g in graphs] + [f.node for f in model.functions]:
        for attribute in (a for node in body for a in node.attribute if a.name == "sparse_value"):
            attribute.t.CopyFrom(_dense(attribute.sparse_tensor, external))
            _retype_as_tensor(attribute)


def _retype_as_tensor(attribute: onnx.AttributeProto) -> None:
    attribute.ClearField("sparse_tensor")
    attribute.ClearField("floats")
    attribute.name, attribute.type = "value", onnx.AttributeProto.TENSOR


def _dense(sparse: onnx.SparseTensorProto, external: ExternalData) -> onnx.TensorProto:
    if math.prod(sparse.dims) * ir.DataType(sparse.values.data_type).bitwidth >= 8 * 2**31:
        raise ValueError(f"sparse tensor {sparse.values.name!r} is over 2 GB when filled in")
    _embed(sparse.values, external)
    _embed(sparse.indices, external)
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.flat[indices] = values
    return numpy_helper.from_array(dense, sparse.values.name)
