"""Progress as bars or as plain lines, shown only where the command line turned it on."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from tqdm import tqdm

from quantize_cli.errors import printable

T = TypeVar("T")

_SECONDS_APART = 30


@dataclass(eq=False)
class _Tracked:
    label: str
    total: int | None
    started: float
    done: int = 0

    def line(self) -> str:
        count = f"{self.label}: {self.done}" + (f" of {self.total}" if self.total else "")
        figures = self.done, self.total or 0, monotonic() - self.started
        left = float(tqdm.format_meter(*figures, bar_format="{remaining_s}"))
        time = f"{left:.0f} s" if left < 90 else f"{left / 60:.0f} min"
        return f"{count}, about {time} left" if left >= 1 else count


class ProgressLines:
    """For a log. One clock serves all steps, so that many short ones show as one long one does."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.write, self._last = write, monotonic()
        self._open: list[_Tracked] = []

    def follow(self, items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
        step = _Tracked(label, len(items) if isinstance(items, Sized) else total, monotonic())
        self._open.append(step)
        try:
            for item in items:
                yield item
                step.done += 1
                if monotonic() - self._last >= _SECONDS_APART:
                    self._last = monotonic()
                    self.write(self._open[0].line())
        finally:
            self._open.remove(step)


show_lines: ContextVar[ProgressLines | None] = ContextVar("show_lines", default=None)
show_bars: ContextVar[bool] = ContextVar("show_bars", default=False)
log = logging.getLogger("quantize_cli")


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    log.debug(label)
    if show_bars.get():
        return tqdm(items, desc=label, total=total, leave=False, dynamic_ncols=True)
    lines = show_lines.get()
    return lines.follow(items, label, total) if lines else items


def announce(text: str) -> None:
    """What a user should know before the wait, and not after it."""
    if lines := show_lines.get():
        lines.write(printable(text))
