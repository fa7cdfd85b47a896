import io

import onnx
import pytest
from google.protobuf.message import DecodeError

from quantize_cli.graph.piecewise import merge_fields
from tests.models import traps

# Fields 100 to 102, which no ONNX has: a number of two bytes, and of each fixed width.
UNKNOWN = b"\xa0\x06\xac\x02" + b"\xa9\x06" + bytes(8) + b"\xb5\x06" + bytes(4)


class Watched(io.BytesIO):
    largest = 0

    def read(self, size):
        self.largest = max(self.largest, size)
        return super().read(size)


def parsed(file):
    proto = onnx.ModelProto()
    merge_fields(proto, file, len(file.getvalue()))
    return proto


def test_the_pieces_make_the_same_model_and_none_holds_two_weights():
    proto, _ = traps.CASES["plain_cnn"]()
    file = Watched(proto.SerializeToString() + UNKNOWN)
    assert parsed(file).SerializeToString() == file.getvalue()
    assert file.largest <= max(x.ByteSize() for x in proto.graph.initializer) + 6


def test_a_file_cut_anywhere_fails_exactly_where_protobuf_does():
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y" * 200])], "g", [], [])
    content = onnx.helper.make_model(graph).SerializeToString() + UNKNOWN
    for cut in (content[:end] for end in range(len(content))):
        try:
            expected = onnx.ModelProto.FromString(cut)
        except DecodeError:
            with pytest.raises(DecodeError):
                parsed(io.BytesIO(cut))
        else:
            assert parsed(io.BytesIO(cut)) == expected
