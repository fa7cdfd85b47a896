"""Whether a file may be replaced: only if this tool wrote it, and it is unchanged since.

Each file ends with a checksum of all that comes before it, so that no list of them is needed.
"""

import contextlib
import enum
import gzip
import hashlib
import itertools
import os
import re
import shutil
import zlib
from pathlib import Path

from quantize_cli.errors import InputError
from quantize_cli.support.atomic import explaining

BLANK = "0" * 64
"""Stands in a file's text for its checksum, until `sealed` fills it in."""

_SEAL = re.compile(rb"checksum\W{1,4}([0-9a-f]{64})\W{0,8}\Z")
_END_BYTES = 1 << 16
_SIGNATURES = {
    # Where a suffix has none, the file is a model.
    ".json": rb'\A\{\s+"schema_version": \d+,\s+"tool_version"',
    ".html": rb"<footer>Made by quantize ",
    ".md": rb"\A(### \S+ (Done|Under|Skipped|Gate|Nothing|Bad|Failed)|\| Model \| Result \| Size)",
    ".toml": rb"\n\[choices[].]",
}
_MODEL_SIGNATURE = rb"quantize\.version"
STATISTICS_SIGNATURE = b'{"kind":"quantize-statistics"'


class Ownership(enum.Enum):
    ABSENT = enum.auto()
    OURS = enum.auto()
    UNSEALED = enum.auto()
    """From a release that kept no checksums, so it may have been edited."""
    THEIRS = enum.auto()


def sealed(text: str) -> bytes:
    before, _, after = text.encode().rpartition(BLANK.encode())
    return before + hashlib.sha256(before).hexdigest().encode() + after


def ownership_of(path: Path) -> Ownership:
    """An empty file counts as absent, as one from `mktemp` does."""
    with explaining(path):
        if not path.is_symlink() and (not path.exists() or not path.stat().st_size):
            return Ownership.ABSENT
        if not path.is_file():
            return Ownership.THEIRS
        start, end = _ends(path)
        if seal := _SEAL.search(end):
            is_same = _checksum(path, len(end) - seal.start(1)) == seal[1].decode()
            return Ownership.OURS if is_same else Ownership.THEIRS
    was_sealed = re.search(rb"checksum\W{1,4}[0-9a-f]{64}", end)
    return (
        Ownership.UNSEALED if not was_sealed and _is_signed(path, start, end) else Ownership.THEIRS
    )


def is_about_a_run(path: Path) -> bool:
    """Whether it is a report, saved settings or statistics: of any release, edited or not."""
    with contextlib.suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
        return file.read(len(STATISTICS_SIGNATURE)) == STATISTICS_SIGNATURE
    return path.suffix.lower() in _SIGNATURES and _is_signed(path, *_ends(path))


def refuse_theirs(path: Path, ownership: Ownership, remedy: str) -> None:
    if ownership is Ownership.THEIRS:
        raise InputError(
            f"{path}: is a file that quantize did not write, or that was changed since, so it is "
            f"not replaced. {remedy}"
        )


def make_way(path: Path, remedy: str) -> str | None:
    """Before a file is replaced or removed. Returns a note, if a copy of it had to be kept."""
    ownership = ownership_of(path)
    refuse_theirs(path, ownership, remedy)
    if ownership is not Ownership.UNSEALED:
        return None
    with explaining(path):
        shutil.copy2(path, backup := backup_of(path))
    return backup_note([backup])


def backup_of(path: Path) -> Path:
    names = (f"{path.name}.bak{number or ''}" for number in itertools.count())
    return next(x for x in map(path.with_name, names) if not os.path.lexists(x))


def backup_note(backups: list[Path]) -> str:
    listed = ", ".join(path.name for path in backups)
    return f"Files of an earlier release have no checksum to show edits, so were kept as {listed}."


def _ends(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        return start, file.read()


def _is_signed(path: Path, start: bytes, end: bytes) -> bool:
    signature = _SIGNATURES.get(path.suffix.lower(), _MODEL_SIGNATURE)
    return any(re.search(signature, part) for part in (start, end))


def _checksum(path: Path, left_out: int) -> str:
    """Of all but the last bytes. Git may have changed the line endings of a text."""
    if path.suffix.lower() in _SIGNATURES:
        return hashlib.sha256(path.read_bytes()[:-left_out].replace(b"\r\n", b"\n")).hexdigest()
    digest, left = hashlib.sha256(), path.stat().st_size - left_out
    with path.open("rb") as file:
        while left and (chunk := file.read(min(left, 1 << 22))):
            digest.update(chunk)
            left -= len(chunk)
    return digest.hexdigest()
