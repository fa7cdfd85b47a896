"""The list of files that marks a folder as one that this tool wrote, and may replace."""

import json
from collections.abc import Iterable
from pathlib import Path

from quantize_cli.errors import InputError
from quantize_cli.support.files import read_config

MANIFEST = "quantize_manifest.json"
_FORMAT = "quantize folder"


def write_manifest(folder: Path, files: Iterable[Path]) -> None:
    content = {"format": _FORMAT, "version": 1, "files": sorted(x.as_posix() for x in files)}
    (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", "ascii")


def written_files(folder: Path) -> frozenset[Path] | None:
    """None for a folder that this tool did not write."""
    try:
        content = read_config(folder / MANIFEST)
    except InputError:
        return None
    files = content.get("files")
    if content.get("format") != _FORMAT or not isinstance(files, list):
        return None
    return frozenset(Path(str(name)) for name in (*files, MANIFEST))
