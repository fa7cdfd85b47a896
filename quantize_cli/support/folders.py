"""Temporary folders that a later run removes if their owner was killed before it could.

The owner holds a lock in each, which the system releases however the process ends.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_LOCK, _MARK = ".lock", ".locked-by-quantize"


@contextlib.contextmanager
def temporary_folder(parent: Path, prefix: str) -> Iterator[Path]:
    remove_abandoned(parent, prefix)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    lock = filelock.FileLock(folder / _LOCK, blocking=False, thread_local=False)
    try:
        # Where the file system has no locks the folder stays unmarked, and nobody else removes it.
        with contextlib.suppress(OSError, NotImplementedError):
            lock.acquire()
            (folder / _MARK).touch()
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError, NotImplementedError):  # Among them, that it is in use.
            if not folder.is_symlink() and (folder / _MARK).exists():
                with filelock.FileLock(folder / _LOCK, blocking=False):
                    shutil.rmtree(folder / "files", ignore_errors=True)
                shutil.rmtree(folder, ignore_errors=True)
