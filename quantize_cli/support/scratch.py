"""Working files, in one temporary folder that is removed at exit."""

import contextlib
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from quantize_cli.errors import InputError

_serial = itertools.count()


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="quantize-", ignore_cleanup_errors=True)


class ScratchFile:
    """An unused path. What is written there is removed with the last reference to this."""

    def __init__(self, suffix: str) -> None:
        self.path = Path(_folder().name) / f"{os.getpid()}-{next(_serial)}{suffix}"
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
