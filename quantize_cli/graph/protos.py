"""Walks over a model in its protobuf form."""

from collections.abc import Container, Iterable, Iterator
from typing import Final

import onnx

STANDARD_DOMAINS = ("", "ai.onnx")
_HIDDEN_DOMAIN = "quantize.hidden"
_DATA_FIELDS: Final = (
    "raw_data",
    "float_data",
    "double_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "external_data",
    "data_location",
)


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _graphs_below(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for body in bodies(node):
            yield body
            yield from _graphs_below(body.node)


def graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph and all that are nested in it."""
    return [model.graph, *_graphs_below(model.graph.node)]


def graphs_in_functions(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [graph for function in model.functions for graph in _graphs_below(function.node)]


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in graphs(model):
        yield from graph.node


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every dense tensor: initializers and attributes, in functions too."""
    every_graph = graphs(model) + graphs_in_functions(model)
    for graph in every_graph:
        yield from graph.initializer
    for body in [g.node for g in every_graph] + [f.node for f in model.functions]:
        for node in body:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor's data a stretch of a file."""
    _clear_data(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: onnx.TensorProto, data: bytes) -> None:
    _clear_data(tensor)
    tensor.raw_data = data


def _clear_data(tensor: onnx.TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)


def opset_of(model: onnx.ModelProto) -> int:
    return max((i.version for i in model.opset_import if i.domain in STANDARD_DOMAINS), default=0)


def hide_operators(model: onnx.ModelProto, also: Container[str] = ()) -> None:
    """Move operators to a domain that onnx's tools pass over: those named, and those that only
    onnxruntime has in the standard domain, such as LayerNormalization before opset 17."""
    opset = opset_of(model)
    for node in nodes(model):
        is_hidden = node.op_type in also or not onnx.defs.has(node.op_type, opset)
        if is_hidden and node.domain in STANDARD_DOMAINS:
            node.domain = _HIDDEN_DOMAIN
    model.opset_import.add(domain=_HIDDEN_DOMAIN, version=1)


def reveal_operators(model: onnx.ModelProto) -> None:
    for node in nodes(model):
        if node.domain == _HIDDEN_DOMAIN:
            node.domain = ""
    imports = [entry for entry in model.opset_import if entry.domain != _HIDDEN_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(imports)
