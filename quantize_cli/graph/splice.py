"""Serializes a model with its weights inline, without ever holding them in memory.

Protobuf's own serializer would take three times their size. The bytes are the same.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import Message

from quantize_cli.graph import protos

Piece: TypeAlias = bytes | Path
"""Some bytes of the result: these, or those in this file."""

_LENGTH_DELIMITED = 2


def inline_pieces(
    model: onnx.ModelProto, file_of: Callable[[onnx.TensorProto], Path]
) -> list[Piece]:
    """The serialized model, in order. Only the weights of subgraphs are read. Spoils `model`."""
    for body in protos.graphs(model)[1:]:
        for tensor in filter(protos.is_external, body.initializer):
            protos.embed(tensor, file_of(tensor).read_bytes())
    tensors = [_tensor_pieces(tensor, file_of) for tensor in model.graph.initializer]
    return _splice(model, "graph", [_splice(model.graph, "initializer", tensors)])


def _tensor_pieces(
    tensor: onnx.TensorProto, file_of: Callable[[onnx.TensorProto], Path]
) -> list[Piece]:
    if not protos.is_external(tensor):
        return [tensor.SerializeToString()]
    file = file_of(tensor)
    protos.embed(tensor, b"")
    return _splice(tensor, "raw_data", [[file]])


def _splice(message: Message, field: str, entries: list[list[Piece]]) -> list[Piece]:
    """The message with these serialized entries in place of a field's own."""
    number = message.DESCRIPTOR.fields_by_name[field].number
    before, after = type(message)(), type(message)()
    for descriptor, value in message.ListFields():
        if descriptor.number != number:
            part = before if descriptor.number < number else after
            part.MergeFrom(type(message)(**{descriptor.name: value}))
    pieces: list[Piece] = [before.SerializeToString()]
    for entry in entries:
        length = sum(len(p) if isinstance(p, bytes) else p.stat().st_size for p in entry)
        pieces += [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(length), *entry]
    return [*pieces, after.SerializeToString()]


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low | 128]) + _varint(rest) if rest else bytes([low])
