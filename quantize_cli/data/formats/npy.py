"""Arrays on disk, of which only the rows asked for are read."""

import contextlib
import math
import shutil
import struct
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array
from quantize_cli.support.files import MAX_SAMPLE_BYTES, reading
from quantize_cli.support.scratch import ScratchFile

_ZIP_HEADER = struct.Struct("<26xHH")
_UNPACK_ABOVE = 1 << 18  # A larger member is unpacked once, and not for each row.
_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True, slots=True)
class _Packed:
    """A compressed member of an archive."""

    archive: Path
    member: str


class StoredArray:
    """Indexed like an array: by a row number, or by `...` for the whole."""

    _unpacking = threading.Lock()

    def __init__(
        self,
        place: Path | ScratchFile | _Packed,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        fortran: bool = False,
    ) -> None:
        self._place, self._offset, self._fortran = place, offset, fortran
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize

    def __getitem__(self, index: Any) -> Array:
        if self.nbytes == 0:
            return np.asarray(np.empty(self.shape, self.dtype)[index])
        place = self._place
        if isinstance(place, _Packed):
            if index is ... or self.nbytes <= _UNPACK_ABOVE:
                with _open_member(place) as file:
                    return np.array(np.lib.format.read_array(file, allow_pickle=False)[index])
            place = self._unpack()
        path = place.path if isinstance(place, ScratchFile) else place
        with _reading_numpy(path):
            # Mapped for this one copy, so that pages do not stay resident.
            order: Any = "F" if self._fortran else "C"
            mapped = np.memmap(path, self.dtype, "r", self._offset, self.shape, order)
            return np.array(mapped[index])

    def _unpack(self) -> Path | ScratchFile:
        with self._unpacking:
            if isinstance(self._place, _Packed):
                copy = ScratchFile(".npy")
                with _open_member(self._place) as source, copy.appending() as target:
                    shutil.copyfileobj(source, target)
                self._place = copy
            return self._place


def open_npy(path: Path) -> StoredArray:
    with _reading_numpy(path), path.open("rb") as file:
        return _from_header(file, path, path, 0, path.stat().st_size)


def open_npz(path: Path) -> dict[str, StoredArray]:
    with _reading_numpy(path), zipfile.ZipFile(path) as archive:
        return {
            member.filename.removesuffix(".npy"): _from_member(archive, member, path)
            for member in archive.infolist()
        }


def _from_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> StoredArray:
    with archive.open(member) as file:
        if member.compress_type != zipfile.ZIP_STORED:
            return _from_header(file, path, _Packed(path, member.filename), 0, member.file_size)
        with path.open("rb") as raw:
            raw.seek(member.header_offset)
            skipped = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(raw.read(_ZIP_HEADER.size)))
        return _from_header(file, path, path, member.header_offset + skipped, member.file_size)


def _from_header(
    file: IO[bytes], path: Path, place: Path | _Packed, start: int, size: int
) -> StoredArray:
    form = np.lib.format
    first = form.read_magic(file) == (1, 0)
    shape, fortran, dtype = (form.read_array_header_1_0 if first else form.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise InputError(
            f"{path}: holds pickled Python objects, which could run code and are never loaded. "
            "Save plain arrays: np.save(path, array), or np.savez(path, **feed) for several inputs."
        )
    array = StoredArray(place, start + file.tell(), shape, dtype, fortran)
    if min(shape, default=0) < 0 or file.tell() + array.nbytes > size:
        raise ValueError("it is truncated")
    if math.prod(shape[1:]) * dtype.itemsize > MAX_SAMPLE_BYTES:
        raise InputError(f"{path}: one sample is over the limit of 2 GiB. Use smaller samples.")
    return array


@contextlib.contextmanager
def _open_member(packed: _Packed) -> Iterator[IO[bytes]]:
    with (
        _reading_numpy(packed.archive),
        zipfile.ZipFile(packed.archive) as archive,
        archive.open(packed.member) as file,
    ):
        yield file


def _reading_numpy(path: Path) -> contextlib.AbstractContextManager[None]:
    return reading(path, "a NumPy file", *_DAMAGE)
