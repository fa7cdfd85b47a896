"""A folder as one model."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantize_cli.folder.layouts import float_files, known_files, listed, onnx_files
from quantize_cli.folder.manifest import MANIFEST
from quantize_cli.graph.external import hub_blobs
from quantize_cli.graph.load import Source
from quantize_cli.graph.parts import joined
from quantize_cli.support.files import hash_file, list_files

_ONNX = re.compile(r"\.(onnx|ort)([._]|$)", re.IGNORECASE)
_OTHER_WEIGHTS = re.compile(
    r"(openvino|coreml)/.*"
    r"|[^/]*\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|gguf|tflite)(\.index\.json)?"
)
"""The same model for another framework. Weights in a subfolder are a module that loaders need."""


@dataclass(frozen=True)
class Part:
    file: Path
    """Relative to the folder."""
    size: int
    data_files: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class FolderSource(Source):
    """Its size is that of the parts. Its hash covers the companions too."""

    path: Path
    parts: Mapping[str, Part]
    companions: tuple[Path, ...]
    """The tokenizer, configs and other files that the output gets copies of."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def read_folder(
    folder: Path,
    read: Callable[[Path], Source],
    every_file: bool,
    unwanted: Collection[Path] = (),
    files: Mapping[str, Path] | None = None,
) -> FolderSource:
    """`unwanted` are the run's samples and reports, which may lie inside the folder.

    `files`, by stem, take the place of those that its layout gives.
    """
    found = onnx_files(folder)
    files = files or (float_files if every_file else known_files)(folder, found)
    sources = {stem: read(folder / file) for stem, file in files.items()}
    parts = {stem: Part(files[stem], x.size, x.data_files) for stem, x in sources.items()}
    companions, strays = _companions(folder, parts.values(), unwanted)
    hashes = [
        *((files[stem].as_posix(), x.sha256) for stem, x in sources.items()),
        *((file.as_posix(), hash_file(folder / file)) for file in companions),
    ]
    note = f"From the folder: {listed(list(files.values()))}."
    if others := [file for file in found if file not in files.values()]:
        note += f" Passed over: {listed(others)}."
    warning = f"Not copied, as links that are broken or lead out of the folder: {listed(strays)}."
    return FolderSource(
        label=str(folder),
        path=folder,
        model=joined({stem: x.model for stem, x in sources.items()}),
        size=sum(x.size for x in sources.values()),
        sha256=hashlib.sha256(repr(hashes).encode()).hexdigest(),
        parts=parts,
        companions=tuple(companions),
        notes=(note,),
        warnings=(warning,) if strays else (),
    )


def _companions(
    folder: Path, parts: Collection[Part], unwanted: Collection[Path]
) -> tuple[list[Path], list[Path]]:
    """The files to copy, and the links that are not followed: a folder may be a stranger's."""
    data = {part.file.parent / name for part in parts for name in part.data_files}
    root = folder.resolve()
    homes, skipped = [root, *hub_blobs(root)], [Path(os.path.realpath(x)) for x in unwanted]
    copied: list[Path] = []
    strays: list[Path] = []
    for path in list_files(folder):
        file, real = path.relative_to(folder), Path(os.path.realpath(path))
        is_weights = _ONNX.search(file.name) or _OTHER_WEIGHTS.fullmatch(file.as_posix())
        if is_weights or file in data or file.name == MANIFEST:
            continue
        if not any(real.is_relative_to(x) and not root.is_relative_to(x) for x in skipped):
            is_own = real.is_file() and any(map(real.is_relative_to, homes))
            (copied if is_own else strays).append(file)
    return copied, strays
