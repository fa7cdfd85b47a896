"""Saves what `analyze` proposes, but never over a file that someone has edited."""

import hashlib
from pathlib import Path

from quantize_cli.errors import InputError
from quantize_cli.support.atomic import check_writable, write_atomically
from quantize_cli.support.files import MAX_CONFIG_BYTES, read_limited


def check(path: Path) -> None:
    check_writable(path)
    content = read_limited(path, MAX_CONFIG_BYTES).replace(b"\r\n", b"\n") if path.exists() else b""
    if content and content != _sealed(content.partition(b"\n")[2]):
        raise InputError(
            f"{path}: was edited, or was not written by `quantize analyze`, so it is not replaced. "
            "Remove it, or name another file with --output."
        )


def write(path: Path, overrides: str) -> None:
    check(path)  # Again, since an analysis can take long enough for an edit to happen.
    write_atomically(path, _sealed(overrides.encode()))


def _sealed(body: bytes) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:12]
    return (
        f"# From `quantize analyze`, which will not overwrite edits. [{checksum}]\n".encode() + body
    )
