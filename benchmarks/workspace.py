"""The folders of a run, and the cache that lets it resume."""

import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from quantize_cli.numerics.tensors import Feed

ROOT = Path(__file__).parent.parent
QUANTIZE = (sys.executable, "-m", "quantize_cli")
FOLDER = functools.partial(click.Path, file_okay=False, resolve_path=True, path_type=Path)
_GIVEN = {"type": FOLDER(exists=True), "required": True, "help": "See docs/benchmarking.md."}
data_option, sources_option, exports_option = (
    click.option(x, **_GIVEN) for x in ("--data", "--sources", "--exports")
)
work_option = click.option(
    "--work", type=FOLDER(), default=ROOT / "benchmarks/work", help="Models and cache."
)

Record = dict[str, Any]


@dataclass(frozen=True)
class Workspace:
    data: Path
    work: Path
    quick: bool = False
    redo: frozenset[str] = frozenset()
    sources: Path | None = None
    exports: Path | None = None
    redone: set[Path] = field(default_factory=set)  # suites share rows, and redo each only once

    @property
    def results(self) -> Path:
        """Everything but the hub's models, which a quick run shares with a full one."""
        return self.work / "quick" if self.quick else self.work

    def stage(self, name: str, folder: Path, key: object, compute: Callable[[], Record]) -> Record:
        """`compute`'s record, from the cache when it was last computed for the same `key`."""
        key = json.dumps(key, default=str)
        path = folder / f"{name}.json"
        saved = read_record(path)
        forced = name.split("-")[0] in self.redo and path not in self.redone
        if forced or saved.get("key") != key:
            path.unlink(missing_ok=True)  # an interrupted stage must not pass for the earlier one
            saved = {"key": key, "record": compute()}
            write_record(path, saved)
            self.redone.add(path)
        return dict(saved["record"])


def noting_failure(compute: Callable[[], Record]) -> Callable[[], Record]:
    def guarded() -> Record:
        try:
            return compute()
        except Exception as error:  # a failure is a finding, and keeps its row
            return {"error": f"{type(error).__name__}: {error}"}

    return guarded


def read_record(path: Path) -> Record:
    return json.loads(path.read_text()) if path.exists() else {}


def write_record(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record, indent=1))
    partial.replace(path)


def digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def describe_files(paths: Iterable[Path]) -> Record:
    paths = list(paths)
    return {"digest": digest(paths), "bytes": sum(path.stat().st_size for path in paths)}


def source_digest() -> str:
    """Changes whenever our tool's code does."""
    return digest((ROOT / "quantize_cli").rglob("*.py"))


@dataclass(frozen=True)
class FeedFolder(Sequence[Feed]):
    """One `.npz` file for each feed, read on demand."""

    folder: Path

    @functools.cached_property
    def paths(self) -> list[Path]:
        return sorted(self.folder.glob("*.npz"))

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[Feed]:
        return map(_load, self.paths)

    def __getitem__(self, index: Any) -> Any:
        paths = self.paths[index]
        return [_load(path) for path in paths] if isinstance(paths, list) else _load(paths)


def _load(path: Path) -> Feed:
    with np.load(path) as arrays:
        return dict(arrays)


def write_feeds(folder: Path, feeds: Iterable[Feed]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.npz"):
        old.unlink()
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:04}.npz", allow_pickle=False, **feed)
