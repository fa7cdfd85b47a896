"""A folder as one model."""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from quantize_cli.folder.companions import companions_of
from quantize_cli.folder.layouts import float_files, known_files, listed, onnx_files
from quantize_cli.graph.load import Source
from quantize_cli.graph.parts import joined
from quantize_cli.support.files import hash_file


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
    models_sha256: str
    """Of the parts alone."""
    parts: Mapping[str, Part]
    companions: tuple[Path, ...]
    """The tokenizer, configs and other files that the output gets copies of."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    samples: frozenset[Path] = frozenset()
    """The files in it that this run read as data."""

    def without(self, samples: Collection[Path]) -> Self:
        """With none of these files among its companions."""
        private, root = {Path(os.path.realpath(path)) for path in samples}, self.path.resolve()
        kept = (x for x in self.companions if (self.path / x).resolve() not in private)
        inside = (x.relative_to(root) for x in private if x.is_relative_to(root))
        return replace(self, companions=tuple(kept), samples=frozenset(inside))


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
    data = {part.file.parent / name for part in parts.values() for name in part.data_files}
    companions, strays = companions_of(folder, files.values(), data, unwanted)
    hashes = [
        *((files[stem].as_posix(), x.sha256) for stem, x in sources.items()),
        *((file.as_posix(), hash_file(folder / file)) for file in companions),
    ]
    note = f"From the folder: {listed(list(files.values()))}."
    others = [file for file in found if file not in files.values()]
    for verb, is_copied in ("Copied as they are", True), ("Passed over", False):
        if some := [file for file in others if (file in companions) == is_copied]:
            note += f" {verb}: {listed(some)}."
    warning = f"Not copied, as links that are broken or lead out of the folder: {listed(strays)}."
    return FolderSource(
        label=str(folder),
        path=folder,
        model=joined({stem: x.model for stem, x in sources.items()}),
        size=sum(x.size for x in sources.values()),
        sha256=hashlib.sha256(repr(hashes).encode()).hexdigest(),
        models_sha256=hashlib.sha256(repr(hashes[: len(parts)]).encode()).hexdigest(),
        parts=parts,
        companions=tuple(companions),
        notes=(note,),
        warnings=(warning,) if strays else (),
    )
