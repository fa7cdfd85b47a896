"""Puts new files into an earlier output, and touches nothing there that is the user's."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from quantize_cli.folder.layouts import listed
from quantize_cli.folder.manifest import MANIFEST, Checksums, write_manifest, written_files
from quantize_cli.graph.load import external_files
from quantize_cli.support import atomic
from quantize_cli.support.files import hash_file
from quantize_cli.support.ownership import (
    Ownership,
    backup_note,
    backup_of,
    ownership_of,
    refuse_theirs,
)

_WEIGHTS = re.compile(r"\.onnx$|[._]data(_\d+)?$")
_REMEDY = "Move it away, or choose another folder with --output."


@dataclass(frozen=True)
class Earlier:
    """What is in the output folder now."""

    folder: Path
    files: Checksums
    is_current: Callable[[Path], bool]
    """Whether a model was made from the float model of this run."""

    @classmethod
    def at(cls, folder: Path, is_current: Callable[[Path], bool]) -> "Earlier":
        return cls(folder, written_files(folder) or {}, is_current)

    def staying(self, new: Iterable[Path]) -> list[Path]:
        """The models that go on lying beside the new files: other variants of the same one."""
        names = {file.name for file in new}
        others = (x for x in self.files if x.suffix == ".onnx" and x.name not in names)
        return [file for file in others if self.is_current(self.folder / file)]

    def ownership(self, file: Path) -> Ownership:
        path = self.folder / file
        if not os.path.lexists(path):
            return Ownership.ABSENT
        if path.is_file() and hash_file(path) == self.files.get(file):
            return Ownership.OURS
        if file.suffix == ".onnx" and ownership_of(path) is Ownership.OURS:
            return Ownership.OURS  # A run was killed before it could list it.
        is_unsealed = self.files.get(file, "") is None and path.is_file()
        return Ownership.UNSEALED if is_unsealed else Ownership.THEIRS


@dataclass
class Update:
    earlier: Earlier
    manifest: dict[Path, str | None] = field(default_factory=dict)
    put: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    backed_up: list[Path] = field(default_factory=list)
    edited: list[Path] = field(default_factory=list)

    def write(self, file: Path, checksum: str | None) -> None:
        """Raises InputError where the user's file is in the way. None is for one yet to be made."""
        path, ownership = self.earlier.folder / file, self.earlier.ownership(file)
        self.manifest[file] = checksum
        if ownership in (Ownership.UNSEALED, Ownership.THEIRS):
            if path.is_file() and hash_file(path) == checksum:
                return
            # An edit stands while what it was made on has not changed. A model card's always does.
            is_same = checksum and checksum == self.earlier.files.get(file)
            if file.suffix == ".md" or (is_same and not _WEIGHTS.search(file.name)):
                self.edited.append(file)
                return
        refuse_theirs(path, ownership, _REMEDY)
        self.backed_up += [file] * (ownership is Ownership.UNSEALED)
        self.put.append(file)

    def clear(self) -> None:
        """After every `write`: the earlier files that are no longer wanted."""
        earlier = self.earlier
        for model in earlier.staying(self.manifest):
            data = external_files(earlier.folder / model)
            stays = (x for x in earlier.files if x == model or earlier.folder / x in data)
            self.manifest = {x: earlier.files[x] for x in stays} | self.manifest
        for file in (x for x in earlier.files if x not in self.manifest):
            ownership = earlier.ownership(file)
            if file.suffix == ".onnx":  # A loader could take it for the new model.
                refuse_theirs(earlier.folder / file, ownership, _REMEDY)
                self.backed_up += [file] * (ownership is Ownership.UNSEALED)
            self.removed += [file] * (ownership is Ownership.OURS)

    def apply(self, draft: Path, samples: Collection[str]) -> list[str]:
        """All of it or, after an error, none. Returns notes on what it did besides writing."""
        folder, spare = self.earlier.folder, draft.with_name("earlier")
        write_manifest(draft, self.manifest, samples)
        if not folder.exists():
            draft.rename(folder)
            return []
        spare.mkdir()
        backups = {file: backup_of(folder / file) for file in self.backed_up}
        put, numbers = [*self.put, Path(MANIFEST)], itertools.count()
        with contextlib.ExitStack() as undo:
            for file in put:
                atomic.keep_permissions(folder / file, draft / file)
            for file in dict.fromkeys([*self.backed_up, *self.removed, *put]):
                if os.path.lexists(folder / file):
                    _move(folder / file, backups.get(file, spare / str(next(numbers))), undo)
                if file in put:
                    (folder / file).parent.mkdir(parents=True, exist_ok=True)
                    _move(draft / file, folder / file, undo)
            undo.pop_all()
        stale = [file for file in self.removed if file.suffix == ".onnx"]
        return [
            *[f"Kept as you edited them: {listed(self.edited)}."] * bool(self.edited),
            *[f"Removed, as out of date: {listed(stale)}."] * bool(stale),
            *[backup_note(list(backups.values()))] * bool(backups),
        ]


def _move(path: Path, target: Path, undo: contextlib.ExitStack) -> None:
    undo.callback(lambda: os.path.lexists(path) or target.rename(path))
    path.rename(target)
