"""Writes the final model: first out of sight, to be tried, and then into place."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from quantize_cli.errors import ToolError
from quantize_cli.graph import protos, store
from quantize_cli.graph.maps import restore_map_types
from quantize_cli.graph.optional_inputs import restore_defaults
from quantize_cli.graph.splice import Piece, inline_pieces
from quantize_cli.support import atomic
from quantize_cli.support.ownership import BLANK
from quantize_cli.support.scratch import ScratchFile

INLINE_LIMIT = 2_000_000_000
"""Protobuf's limit is 2 GiB; a larger model keeps its weights in a file beside it."""
_RECORD_BYTES = 1024  # For the metadata that says what a result was made from.
_ALIGNMENT = 4096  # lets a runtime map each tensor instead of copying it
_CHUNK_BYTES = 4 << 20


_CHECKSUM_KEY = "quantize.checksum"
_Stored = tuple[onnx.TensorProto, Path]


class DataFiles(NamedTuple):
    """Where the weights go if they are not inside the model."""

    name: str | None = None
    """By default, one that is made from their content."""
    always: bool = False
    in_chunks: bool = False
    """As NAME, NAME_1 and so on, each small enough for a browser to hold."""


@dataclass(frozen=True)
class Staged:
    """A complete model that can be loaded from `path` until it is committed."""

    path: Path
    size: int
    """In bytes, external data included."""
    _data: Path | None
    _output: Path | None

    def commit(self) -> None:
        """Move the model to the output path, if there is one."""
        if self._output is None:
            return
        with atomic.explaining(self._output):
            if self._data is None:
                atomic.publish(self.path, self._output)
            else:
                self._publish_both(self._data, self._output)

    def _publish_both(self, data: Path, output: Path) -> None:
        """The data goes first: named by its content, it cannot spoil an earlier model's."""
        target = output.with_name(data.name)
        is_new = not target.exists()
        try:
            atomic.publish(data, target)
            atomic.publish(self.path, output)
        finally:
            if is_new and self.path.exists():
                target.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(model: ir.Model, output: Path | None) -> Iterator[Staged]:
    """Write and check the model. Unless it is committed, nothing of it outlasts the block."""
    destination = output or ScratchFile(".onnx").path
    with atomic.staging_folder(destination) as folder:
        path = folder / "model.onnx"
        with atomic.explaining(destination):
            data = next(iter(write_checked(model, path, DataFiles())), None)
        yield Staged(path, sum(file.stat().st_size for file in folder.iterdir()), data, output)


def write_checked(model: ir.Model, path: Path, files: DataFiles) -> list[Path]:
    """Returns the files of external data."""
    data = _write(model, path, files)
    _check(model, path)
    return data


def size_on_disk(model: ir.Model) -> int:
    """A little over what its files will take."""
    weights = (x.const_value for graph in model.graphs() for x in graph.initializers.values())
    stored = sum(x.nbytes for x in weights if isinstance(x, store.StoredTensor))
    return _lean_proto(model).ByteSize() + stored + _RECORD_BYTES


def _lean_proto(model: ir.Model) -> onnx.ModelProto:
    """The model, pointing at the store, without the inner shapes that a runtime infers anyway."""
    proto = restore_defaults(ir.to_proto(model))
    for graph in protos.graphs(proto):
        del graph.value_info[:]
    restore_map_types(proto)
    for entry in [x for x in proto.metadata_props if x.key == _CHECKSUM_KEY]:
        proto.metadata_props.remove(entry)
    return proto


def _write(model: ir.Model, path: Path, wanted: DataFiles) -> list[Path]:
    proto = _lean_proto(model)
    files = {
        str(held.location): held.on_disk()
        for graph in model.graphs()
        for value in graph.initializers.values()
        if isinstance(held := value.const_value, store.StoredTensor)
    }

    def file_of(tensor: onnx.TensorProto) -> Path:
        return Path(files[protos.external_entries(tensor)["location"]].path)

    stored = [(t, file_of(t)) for t in protos.tensors(proto) if protos.is_external(t)]
    size = proto.ByteSize() + sum(file.stat().st_size for _, file in stored)
    data: list[Path] = []
    if size < INLINE_LIMIT and not wanted.always:
        pieces = inline_pieces(proto, file_of)
    else:
        for index, chunk in enumerate(_grouped(stored) if wanted.in_chunks else [stored]):
            name = f"{wanted.name}_{index}" if index else wanted.name
            data.append(_write_data(chunk, path.parent, name))
        pieces = [proto.SerializeToString()]
    # Protobuf adds a field that comes last to its list, so this is one more entry of the metadata.
    seal = onnx.ModelProto(metadata_props=[{"key": _CHECKSUM_KEY, "value": BLANK}])
    digest = hashlib.sha256()
    with atomic.durable(path) as stream:
        for piece in _chunks(*pieces, seal.SerializeToString().removesuffix(BLANK.encode())):
            stream.write(piece)
            digest.update(piece)
        stream.write(digest.hexdigest().encode())
    return data


def _grouped(stored: list[_Stored]) -> list[list[_Stored]]:
    groups: list[list[_Stored]] = []
    room = 0
    for item in stored:
        size = item[1].stat().st_size + _ALIGNMENT
        if size > room:
            groups.append([])
            room = INLINE_LIMIT
        groups[-1].append(item)
        room -= size
    return groups


def _write_data(stored: list[_Stored], folder: Path, name: str | None) -> Path:
    draft, digest, offsets = folder / ".data", hashlib.sha256(), []
    with atomic.durable(draft) as stream:
        for _, file in stored:
            padding = bytes(-stream.tell() % _ALIGNMENT)
            offsets.append(stream.tell() + len(padding))
            for chunk in _chunks(padding, file):
                stream.write(chunk)
                digest.update(chunk)
    name = name or f"weights-{digest.hexdigest()[:16]}.onnx.data"
    for (tensor, file), offset in zip(stored, offsets, strict=True):
        protos.point_at(tensor, name, offset, file.stat().st_size)
    return draft.rename(folder / name)


def _chunks(*pieces: Piece) -> Iterator[bytes]:
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
            continue
        with piece.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk


def _check(model: ir.Model, path: Path) -> None:
    if _complaint(path) is None:
        return
    # The checker stops at its first complaint, which may be about a habit of the source.
    proto = _lean_proto(model)
    _excuse_inherited_faults(proto)
    copy = store.ModelFile(proto)
    if (complaint := _complaint(copy.path)) is not None:
        raise ToolError(
            f"The result fails onnx's checker, so it was not written: {complaint} "
            "This is a fault in quantize; please report it."
        )


def _complaint(path: Path) -> str | None:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        return " ".join(str(error).split())
    return None


def _excuse_inherited_faults(proto: onnx.ModelProto) -> None:
    """Mend what onnxruntime accepts, the checker does not, and a result has to keep: inputs and
    outputs of unknown rank, and onnxruntime's own operators in the standard domain."""
    protos.hide_operators(proto)
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.WhichOneof("value") in (None, "tensor_type"):
            value.type.tensor_type.shape.SetInParent()
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
