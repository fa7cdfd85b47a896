"""Working files, in one temporary folder that is removed at exit."""

import atexit
import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from quantize_cli.errors import InputError
from quantize_cli.support.folders import temporary_folder

_serial = itertools.count()


@functools.cache
def _folder() -> Path:
    stack, owner = contextlib.ExitStack(), os.getpid()
    try:
        folder = stack.enter_context(temporary_folder(Path(tempfile.gettempdir()), "quantize-"))
    except OSError as error:
        raise InputError(
            f"There is no folder for working files ({error.strerror}). "
            "Point TMPDIR at a writable folder with room for twice the model."
        ) from error
    # A forked child shares the folder, and must not remove it.
    atexit.register(lambda: stack.close() if os.getpid() == owner else None)
    return folder


class ScratchFile:
    """An unused path. What is written there is removed with the last reference to this."""

    def __init__(self, suffix: str) -> None:
        self.path = _folder() / f"{os.getpid()}-{next(_serial)}{suffix}"
        weakref.finalize(self, self.path.unlink, missing_ok=True)

    @contextlib.contextmanager
    def appending(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("ab") as file:
                yield file
        except OSError as error:
            raise InputError(
                f"{self.path.parent}: cannot write working files ({error.strerror}). Free some "
                "space, or point TMPDIR at a folder with room for the samples and twice the model."
            ) from error


def scratch_folder() -> Path:
    """As the user knows it."""
    return _folder().parents[1]


def new_scratch_folder() -> Path:
    """It stays until the process ends, unless its owner removes it."""
    (folder := _folder() / f"{os.getpid()}-{next(_serial)}").mkdir()
    return folder


def require_room(label: str, folder: Path, needed: float, setting: str) -> None:
    there = next(x for x in (folder.absolute(), *folder.absolute().parents) if x.exists())
    if (free := shutil.disk_usage(there).free) < needed:
        raise InputError(
            f"{label}: needs about {needed / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Free some, or point {setting} at a larger disk."
        )
