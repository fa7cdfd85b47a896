"""Progress bars on stderr, shown only where the command line turned them on."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

show_bars: ContextVar[bool] = ContextVar("show_bars", default=False)
log = logging.getLogger("quantize_cli")


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    log.debug(label)
    if not show_bars.get():
        return items
    return tqdm(items, desc=label, total=total, leave=False, dynamic_ncols=True)


@contextlib.contextmanager
def counter(label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """A bar that the caller moves on."""
    hidden = not show_bars.get()
    with tqdm(
        desc=label, total=total, unit=unit, leave=False, dynamic_ncols=True, disable=hidden
    ) as bar:
        yield bar.update
