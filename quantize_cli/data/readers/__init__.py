"""One reader for each kind of file. Adding a file here, with a `READER`, adds a kind."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantize_cli.data.sample import Context, Sample


@dataclass(frozen=True)
class Reader:
    kind: str
    suffixes: tuple[str, ...]
    read: Callable[[Sequence[Path], Context], Sequence[Sample]]
    only_for: Callable[[Context], bool] | None = None
    """Which models take this kind. For those, it wins a suffix that another reader has too."""
    if_named: tuple[str, ...] = ()
    """Suffixes that it reads only when the user names the file, since other files have them too."""

    def suits(self, context: Context) -> bool:
        return self.only_for is None or self.only_for(context)


@functools.cache
def all_readers() -> list[Reader]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(name).READER for name in names]


def reader_for(suffix: str, context: Context, is_named: bool = False) -> Reader | None:
    """Of those with this suffix, one that suits the model if any does."""
    found = (x for x in all_readers() if suffix.lower() in x.suffixes + x.if_named * is_named)
    return max(found, key=lambda r: (r.suits(context), r.only_for is not None), default=None)
