"""Finished work on disk, from which a run that was stopped goes on. Nothing in it is pickled."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from quantize_cli.support import atomic

T = TypeVar("T")
_ABANDONED_S = 7 * 24 * 3600


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path | None = None
    """Without one, nothing is kept."""
    scope: tuple[object, ...] = ()
    """All that its entries depend on, besides their keys."""

    @classmethod
    def named(cls, *identity: object) -> "Checkpoint":
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "quantize")
        with contextlib.suppress(OSError):
            for old in home.glob("unfinished-*"):
                if time.time() - old.stat().st_mtime > _ABANDONED_S:
                    shutil.rmtree(old)
        return cls(home / f"unfinished-{_digest(identity)}")

    def within(self, *scope: object) -> "Checkpoint":
        return dataclasses.replace(self, scope=(*self.scope, *scope))

    def once(self, key: object, make: Callable[[], T], types: Sequence[type] = ()) -> T:
        """The result may hold arrays, numbers, text, tuples, dictionaries and these dataclasses."""
        if self.folder is None:
            return make()
        path = self.folder / f"{_digest((self.scope, key))}.npz"
        damage = OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile
        with contextlib.suppress(*damage), np.load(path, allow_pickle=False) as arrays:
            layout = json.loads(arrays["layout"].item())
            return cast("T", _rebuilt(layout, arrays, {x.__name__: x for x in types}))
        made, parts = make(), dict[str, Any]()
        layout = json.dumps(_taken_apart(made, parts))
        with contextlib.suppress(OSError):  # A run can do without.
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with atomic.durable(draft := path.with_suffix(f".{os.getpid()}")) as file:
                np.savez(file, layout=layout, **parts)
            draft.replace(path)
        return made

    def clear(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _taken_apart(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := f"array {len(arrays)}"] = value
        return {"array": name}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: _taken_apart(vars(value), arrays)["dict"]}
    if isinstance(value, dict):
        return {"dict": {name: _taken_apart(x, arrays) for name, x in value.items()}}
    return [_taken_apart(x, arrays) for x in value] if isinstance(value, tuple) else value


def _rebuilt(layout: Any, arrays: Any, types: dict[str, type]) -> Any:
    if isinstance(layout, list):
        return tuple(_rebuilt(x, arrays, types) for x in layout)
    if not isinstance(layout, dict):
        return layout
    ((kind, content),) = layout.items()
    if kind == "array":
        return arrays[content]
    return {**types, "dict": dict}[kind](
        **{n: _rebuilt(x, arrays, types) for n, x in content.items()}
    )
