"""Sequences that make their items on demand, so that samples need not fit in memory."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast, overload

T = TypeVar("T")


class Lazy(Sequence[T]):
    """A sequence whose items are made on each access and never kept."""

    def __init__(self, length: int, make: Callable[[int], T]) -> None:
        self._length, self._make = length, make

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        chosen = range(self._length)[index]
        if isinstance(chosen, range):
            return Lazy(len(chosen), lambda i: self._make(chosen[i]))
        return self._make(chosen)


def chain(parts: Sequence[Sequence[T]]) -> Sequence[T]:
    starts = [0, *itertools.accumulate(map(len, parts))]

    def item(index: int) -> T:
        part = bisect.bisect_right(starts, index) - 1
        return parts[part][index - starts[part]]

    return Lazy(starts[-1], item)


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most this many items, evenly spread."""
    count = min(most, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


class Memo(dict[Hashable, Any]):
    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
        return cast("T", self[key])
