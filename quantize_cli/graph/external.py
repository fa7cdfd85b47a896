"""Reading a model's external data, from its own folder only."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath

import onnx

from quantize_cli.errors import InputError
from quantize_cli.graph import protos
from quantize_cli.support.files import LFS_POINTER

_CHUNK_BYTES = 4 << 20


class ExternalData:
    """The data files of one model. Every byte that is read is also passed to `observe`."""

    def __init__(self, label: str, model: Path | None, observe: Callable[[bytes], object]) -> None:
        self._label, self._model, self._observe = label, model, observe
        self._files: dict[str, Path] = {}

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in set(self._files.values()))

    @property
    def locations(self) -> tuple[str, ...]:
        return tuple(self._files)

    def locate(self, tensor: onnx.TensorProto, length: int) -> tuple[Path, int]:
        """The file and offset of a tensor's `length` bytes, which are known to be there."""
        entries = protos.external_entries(tensor)
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._find(location)
        file = self._files[location]
        offset, stated = entries.get("offset") or "0", entries.get("length") or "0"
        if not (offset.isdecimal() and stated.isdecimal() and int(stated) in (0, length)):
            raise InputError(
                f"{self._label}: tensor {tensor.name!r} needs {length} bytes, but its external "
                f"data has offset {offset!r} and length {stated!r}. Export the model again."
            )
        if file.stat().st_size < int(offset) + length:
            raise InputError(
                f"{self._label}: its external data file {location!r} is truncated: it has "
                f"{file.stat().st_size} bytes, and tensor {tensor.name!r} ends at byte "
                f"{int(offset) + length}. Copy or download it again."
            )
        return file, int(offset)

    def read(self, tensor: onnx.TensorProto, length: int) -> Iterator[bytes]:
        file, offset = self.locate(tensor, length)
        try:
            with file.open("rb") as stream:
                stream.seek(offset)
                for start in range(0, length, _CHUNK_BYTES):
                    chunk = stream.read(min(_CHUNK_BYTES, length - start))
                    self._observe(chunk)
                    yield chunk
        except OSError as error:
            raise self._unreadable(file.name, error) from error

    def _find(self, location: str) -> Path:
        if self._model is None:
            raise InputError(
                f"{self._label}: its weights are in the external file {location!r}, which was not "
                "loaded. Pass the model's path instead, or load it with its external data."
            )
        if not _is_plain_relative(location):
            raise self._outside(location)
        # A link to a model may have the data beside the link, or beside the model itself.
        folders = [self._model.parent.resolve(), self._model.resolve().parent]
        try:
            found = [folder / location for folder in folders if (folder / location).is_file()]
            if not found:
                raise InputError(
                    f"{self._label}: its external data file {location!r} is missing. "
                    f"Copy or download it into {folders[0]}."
                )
            file = found[0].resolve()
            if not any(map(file.is_relative_to, folders + hub_blobs(folders[0]))):
                raise self._outside(location)
            with file.open("rb") as stream:
                start = stream.read(len(LFS_POINTER))
        except OSError as error:
            raise self._unreadable(location, error) from error
        if start == LFS_POINTER:
            raise InputError(
                f"{self._label}: its external data file {location!r} is a Git LFS pointer, not "
                "the data. Fetch it with `git lfs pull`."
            )
        return file

    def _outside(self, location: str) -> InputError:
        return InputError(
            f"{self._label}: its external data path {location!r} leads outside the model's folder, "
            "and is not followed. Save the model with its data file beside it."
        )

    def _unreadable(self, location: str, error: OSError) -> InputError:
        return InputError(
            f"{self._label}: its external data file {location!r} cannot be read "
            f"({error.strerror}). Check the file and its permissions."
        )


def _is_plain_relative(location: object) -> bool:
    if not isinstance(location, str) or "\0" in location:  # protobuf gives bytes for bad UTF-8
        return False
    path = PureWindowsPath(os.path.normpath(location))  # which knows both kinds of slash
    return not path.anchor and ".." not in path.parts


def hub_blobs(folder: Path) -> list[Path]:
    """In a Hugging Face cache, every file under `snapshots` is a link into `blobs`."""
    return [above.parent / "blobs" for above in folder.parents if above.name == "snapshots"]
