"""Files that appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from quantize_cli.errors import InputError
from quantize_cli.support.folders import temporary_folder


def check_writable(path: Path) -> None:
    """Refuse now a path that could not be written later."""
    with explaining(path):
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Give the name of a file to write.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is a device or a pipe. Give the name of an ordinary file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: is read-only. Make it writable, or choose another name.")
        if not path.parent.is_dir():
            raise InputError(
                f"{path}: there is no folder {path.parent}. Create it, or choose another path."
            )
    with staging_folder(path) as folder, explaining(path):
        (folder / path.name).touch()


def write_atomically(path: Path, content: bytes) -> None:
    check_writable(path)
    with staging_folder(path) as folder, explaining(path):
        with durable(folder / "draft") as file:
            file.write(content)
        publish(folder / "draft", path)


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Report a failure of the file system as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Choose a writable folder with enough free space."
        ) from error


@contextlib.contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, so on its file system, that goes with all that is in it."""
    with contextlib.ExitStack() as stack:
        with explaining(path):
            folder = stack.enter_context(temporary_folder(path.parent, ".quantize-"))
        yield folder


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """A new file, flushed on closing: some file systems report a full disk no earlier."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def publish(draft: Path, path: Path) -> None:
    """Move a finished file into place. A file that it replaces passes on its permissions."""
    keep_permissions(path, draft)
    draft.replace(path)


def keep_permissions(path: Path, draft: Path) -> None:
    if path.is_file() and not path.is_symlink():
        with contextlib.suppress(OSError):  # not every file system has permissions
            shutil.copymode(path, draft)
        with contextlib.suppress(OSError, AttributeError):  # nor may everyone give every group
            os.chown(draft, -1, path.stat().st_gid)
