"""Parses a model one weight at a time. Parsed at once, it would be in memory twice."""

from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

_NUMBER, _SIZED = 0, 2  # Protobuf's wire types. The low three bits of a field's tag give its type.
_FIXED_BYTES = {1: 8, 5: 4}
_GRAPH_TAG = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _SIZED


def merge_fields(message: Message, file: BinaryIO, end: int) -> None:
    """Those from the file's position up to `end`. Raises DecodeError."""
    while (start := file.tell()) < end:
        tag = _varint(file)
        number = _varint(file) if tag & 7 in (_NUMBER, _SIZED) else 0
        stop = file.tell() + (number if tag & 7 == _SIZED else _FIXED_BYTES.get(tag & 7, 0))
        if stop > end:
            raise DecodeError
        if tag == _GRAPH_TAG and isinstance(message, onnx.ModelProto):
            message.graph.SetInParent()
            merge_fields(message.graph, file, stop)
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError
