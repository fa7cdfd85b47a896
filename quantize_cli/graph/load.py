"""Reads a model, or says exactly what is wrong with the file."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from quantize_cli.errors import InputError
from quantize_cli.graph import protos
from quantize_cli.graph.external import ExternalData
from quantize_cli.graph.maps import refuse_map_inputs, set_map_types_aside
from quantize_cli.graph.optional_inputs import meant_to_be_fed, set_defaults_aside
from quantize_cli.graph.passes.float32 import compute_in_float32
from quantize_cli.graph.piecewise import merge_fields
from quantize_cli.graph.unpack import unpack
from quantize_cli.graph.wiring import check_wiring
from quantize_cli.support.files import LFS_POINTER

_IN_MEMORY = "the model"
_PROTOBUF_LIMIT = 2**31
_SIGNATURE_BYTES = 256
_EXPORT = "Export the model to ONNX first."
_OTHER_FORMATS = (
    # (offset, signature, what the file is, the remedy)
    (0, LFS_POINTER, "a Git LFS pointer", "Fetch the model with `git lfs pull`."),
    (0, b"/annex/objects", "a git-annex pointer", "Fetch the model with `git annex get`."),
    (0, b"PK\x03\x04", "a zip archive or PyTorch checkpoint", "Unpack it, or export it to ONNX."),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first."),
    (0, b"\x80", "a Python pickle", _EXPORT),
    (0, b"\x89HDF", "an HDF5 (Keras) file", _EXPORT),
    (0, b"\x93NUMPY", "a NumPy array", "Pass samples with --data, after the model."),
    (0, b"GGUF", "a GGUF file", _EXPORT),
    (0, b"<", "a web page or XML", "Download the raw .onnx file, not the page about it."),
    (4, b"TFL3", "a TensorFlow Lite model", _EXPORT),
    (4, b"ORTM", "in onnxruntime's own format", "Pass the .onnx file that it was made from."),
    (8, b'{"', "a safetensors file", "Pass the folder that holds it and its config.json."),
)


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. `size` and `sha256` cover its external data too."""

    label: str
    path: Path | None
    model: ir.Model
    size: int
    sha256: str
    data_files: tuple[str, ...] = ()
    """Where its external data lies, as the model names it."""


def read_model(
    model: Path | onnx.ModelProto, admit: Callable[[onnx.ModelProto, str], None]
) -> Source:
    """`admit` may refuse the parsed file, before its weights are copied."""
    path = model if isinstance(model, Path) else None
    label = _IN_MEMORY if path is None else str(path)
    with _opened(model) if isinstance(model, Path) else io.BytesIO(_serialize(model)) as file:
        digest, size = hashlib.file_digest(file, "sha256"), file.seek(0, io.SEEK_END)
        proto = _parse(file, size, label)
    admit(proto, label)
    refuse_map_inputs(proto, label)
    external = ExternalData(label, path, digest.update)
    try:
        loaded = _to_ir(proto, external)
    except (ValueError, TypeError, IndexError, AssertionError, ir.serde.SerdeError) as error:
        raise InputError(
            f"{label}: is not a valid ONNX model: {_root_cause(error)}. Export it again."
        ) from error
    return Source(label, path, loaded, size + external.size, digest.hexdigest(), external.locations)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a folder, where an .onnx file was expected.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is a device or a pipe. Save the model to a file first.")
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            raise InputError(
                f"{path}: is over 2 GB, which no ONNX file can be. Pass the .onnx file that "
                "refers to this data, or export the model with external data."
            )
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        cause = "is a link to a file that is gone" if path.is_symlink() else "no such file"
        raise InputError(f"{path}: {cause}. Check the path to the model.") from error
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error


def _serialize(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise InputError(
            f"{_IN_MEMORY}: is over 2 GB. Save it with external data, and pass its path."
        ) from error


def _parse(file: BinaryIO, size: int, label: str) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    file.seek(0)
    try:
        merge_fields(proto, file, size)
    except DecodeError as error:
        raise InputError(f"{label}: {_diagnose(file, size)}") from error
    # The opsets follow the graph, so a file that is cut between fields parses but lacks them.
    if not (proto.HasField("graph") and proto.opset_import):
        raise InputError(f"{label}: {_diagnose(file, size)}")
    if not proto.graph.output:
        raise InputError(f"{label}: its graph has no outputs. Export the model again.")
    return proto


def _diagnose(file: BinaryIO, size: int) -> str:
    file.seek(0)
    if not (content := file.read(_SIGNATURE_BYTES)):
        return "is empty. Export or download the model again."
    for offset, signature, kind, remedy in _OTHER_FORMATS:
        if content.startswith(signature, offset):
            return f"is {kind}, not an ONNX model. {remedy}"
    if content.startswith(b"\x08"):  # the tag of `ir_version`, a model's first field
        return f"is a truncated or damaged ONNX model ({size} bytes). Copy or download it again."
    return "is not an ONNX model. Pass an .onnx file, exported from your framework."


def _to_ir(proto: onnx.ModelProto, external: ExternalData) -> ir.Model:
    in_order = check_wiring(proto)
    set_map_types_aside(proto)
    _drop_initializers_from_inputs(proto)
    _import_each_domain_once(proto)
    model = unpack(proto, external)
    set_defaults_aside(model)
    if any(
        x.dtype == ir.DataType.BFLOAT16
        for x in (*model.graph.inputs, *model.graph.initializers.values())
    ):
        # The CPU has no kernels for it, and numpy no type in which to feed it.
        compute_in_float32(model, keeps_interface=False)
    if not in_order:
        model.graph.sort()
    if any(graph.initializers for graph in model.graphs()):
        model.ir_version = max(model.ir_version, 4)  # before 4, each had to be an input too
    return model


def _import_each_domain_once(proto: onnx.ModelProto) -> None:
    """Exporters repeat a domain, or use both names of the standard one. The last entry counts."""
    versions = {
        "" if entry.domain in protos.STANDARD_DOMAINS else entry.domain: entry.version
        for entry in proto.opset_import
    }
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())


def _drop_initializers_from_inputs(proto: onnx.ModelProto) -> None:
    """An initializer that is also an input can be overridden, so nothing treats it as constant."""
    fed = meant_to_be_fed(proto)
    for graph in protos.graphs(proto):
        constants = {tensor.name for tensor in graph.initializer}
        constants.update(tensor.values.name for tensor in graph.sparse_initializer)
        constants -= fed
        for index in reversed(range(len(graph.input))):
            if graph.input[index].name in constants:
                del graph.input[index]


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).split(". ")[0].rstrip(".")[:200]


def external_files(path: Path) -> set[Path]:
    """Where the model says that its weights are. None for a file that is not a model."""
    try:
        with _opened(path) as file:
            if b"location" not in file.read():  # Spares most models the parsing.
                return set()
            proto = _parse(file, file.tell(), str(path))
    except InputError:
        return set()  # Loading the model will say what is wrong with it.
    names = {protos.external_entries(tensor).get("location") for tensor in protos.tensors(proto)}
    return {
        folder / str(x) for x in names - {None} for folder in (path.parent, path.resolve().parent)
    }
