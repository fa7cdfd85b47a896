"""Finding files, and turning the failures of reading them into messages."""

import codecs
import contextlib
import hashlib
import importlib
import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from quantize_cli.errors import InputError

LFS_POINTER = b"version https://git-lfs"
DEFAULT_FOLDER = "calibration_data"
"""Where samples are looked for unasked."""
MAX_DEPTH = 32
MAX_FILES = 2_000_000
MAX_SAMPLE_BYTES = 2 << 30
MAX_CONFIG_BYTES = 16 << 20

_CLUTTER = {"__MACOSX", "__pycache__"}


def list_files(folder: Path, *, nested: bool = True) -> list[Path]:
    """Visible files in natural order (2 before 10), following links but never in a circle."""
    files: list[Path] = []

    def visit(place: Path, above: tuple[Path, ...]) -> None:
        if len(above) > MAX_DEPTH or len(files) > MAX_FILES:
            raise InputError(
                f"{folder}: over the limit of {MAX_DEPTH} levels of folders or {MAX_FILES:,} "
                "files. Point at the folder that holds the samples."
            )
        with reading(place, "a folder"), os.scandir(place) as scan:
            entries = sorted(scan, key=lambda entry: _natural_order(entry.name))
        for entry in entries:
            path = place / entry.name
            if entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            if not os.path.isdir(entry):
                # A broken link stays, to be reported if it is named like a sample.
                if os.path.isfile(entry) or not os.path.exists(entry):
                    files.append(path)
            elif nested and path.resolve() not in above:
                visit(path, (*above, path.resolve()))

    visit(folder, (folder.resolve(),))
    return files


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


@contextlib.contextmanager
def reading(path: Path, kind: str, *damage: type[Exception]) -> Iterator[None]:
    """Report an OSError, or one of the errors that mean `damage`, as bad input."""
    expected: tuple[type[Exception], ...] = (OSError, *damage)
    try:
        yield
    except expected as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(
                f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
            ) from error
        if _is_lfs_pointer(path):
            raise InputError(
                f"{path}: is a Git LFS pointer, not {kind}. Run `git lfs pull`."
            ) from error
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path}: cannot be read as {kind} ({reason}). Replace it with a sound copy."
        ) from error


def _is_lfs_pointer(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER
    return False


def read_limited(path: Path, limit: int) -> bytes:
    with reading(path, "a file"):
        if path.stat().st_size <= limit:
            with path.open("rb") as file:
                content = file.read(path.stat().st_size or limit + 1)
            if len(content) <= limit:
                return content
    raise InputError(f"{path}: is over the limit of {limit >> 20} MiB. Give a part of it.")


def read_config(path: Path) -> dict[str, Any]:
    with reading(path, "a JSON object", ValueError, RecursionError):
        config = json.loads(read_limited(path, MAX_CONFIG_BYTES))
        if not isinstance(config, dict):
            raise ValueError(f"it holds a {type(config).__name__}")
    return config


def parse_toml(content: bytes) -> dict[str, Any]:
    """Windows editors add a byte-order mark, and PowerShell writes UTF-16."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return tomllib.loads(content.decode("utf-16" if wide else "utf-8-sig"))


def hash_file(path: Path) -> str:
    with reading(path, "a file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def import_extra(module: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        package = module.partition(".")[0]
        raise InputError(
            f"{path}: reading {extra} needs the {package} package ({error}). "
            f'Run `pip install ".[{extra}]"` in a clone of this project, or '
            f"`pip install {package}`."
        ) from error
