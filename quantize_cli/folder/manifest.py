"""The list of the files that this tool wrote into a folder, each with its checksum."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from quantize_cli.errors import InputError
from quantize_cli.support.files import read_config

MANIFEST = "quantize_manifest.json"
_FORMAT = "quantize folder"

Checksums = Mapping[Path, str | None]
"""None for a file that version 1 listed, since it kept no checksums."""


def alias_of(sample: Path) -> str:
    """Stands in the manifest for a file of the source, whose name may be private."""
    return hashlib.sha256(os.fsencode(sample.as_posix())).hexdigest()[:16]


def earlier_samples(folder: Path) -> set[str]:
    """The aliases of the source's files that earlier runs read as data."""
    listed = written_files(folder) is not None and read_config(folder / MANIFEST).get("samples")
    return set(map(str, listed)) if isinstance(listed, list) else set()


def write_manifest(folder: Path, files: Checksums, samples: Collection[str]) -> None:
    named = dict(sorted((path.as_posix(), checksum) for path, checksum in files.items()))
    content = {"format": _FORMAT, "version": 2, "files": list(named), "sha256": named}
    content["samples"] = sorted(samples)
    (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", "ascii")


def written_files(folder: Path) -> Checksums | None:
    """None for a folder that this tool did not write."""
    try:
        content = read_config(folder / MANIFEST)
    except InputError:
        return None
    files, checksums = content.get("files"), content.get("sha256", {})
    if content.get("format") != _FORMAT or not (
        isinstance(files, list) and isinstance(checksums, dict)
    ):
        return None
    paths = {Path(name): checksums.get(name) for name in map(str, files)}
    # A folder may be a stranger's, and its list must not lead out of it.
    return {path: x for path, x in paths.items() if not path.anchor and ".." not in path.parts}
