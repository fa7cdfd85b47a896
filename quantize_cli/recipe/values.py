"""Readers for option values, as typed in a shell, written in TOML or passed from Python.

Each returns the value as `Options` holds it, or raises ValueError saying what it expected.
"""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

T = TypeVar("T")
ValueReader: TypeAlias = Callable[[object], T]

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing when none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false.")
    return value


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("expected a string that is not empty.")
    return value


def path(value: object) -> Path:
    try:
        return Path(text(value))
    except ValueError:
        raise ValueError("expected a path.") from None


def metric(value: object) -> str | Callable[..., float]:
    return value if callable(value) else text(value)


@dataclass(frozen=True)
class OneOf:
    names: Collection[str]

    def __call__(self, value: object) -> str:
        if isinstance(value, str) and value.lower() in self.names:
            return value.lower()
        hint = suggestion(str(value), self.names)
        raise ValueError(f"expected one of {', '.join(self.names)}.{hint}")


def whole(low: int, high: int | None = None) -> ValueReader[int]:
    def read(value: object) -> int:
        number = _integer(value)
        if number is None or number < low or (high is not None and number > high):
            limits = f"of {low} or more" if high is None else f"from {low} to {high}"
            raise ValueError(f"expected a whole number {limits}.")
        return number

    return read


def real(wanted: str, accept: Callable[[float], bool], unit: str = "") -> ValueReader[float]:
    def read(value: object) -> float:
        number = _finite(value.lower().removesuffix(unit) if isinstance(value, str) else value)
        if number is None or not accept(number):
            raise ValueError(f"expected {wanted}.")
        return number

    return read


def several(read_one: ValueReader[T], separators: str | None = None) -> ValueReader[tuple[T, ...]]:
    """One value or a list of them. A string is split at any of `separators`."""

    def split(item: object) -> list[Any]:
        if separators and isinstance(item, str):
            return re.split(f"[{separators}]+", item.strip())
        return [item]

    def read(value: object) -> tuple[T, ...]:
        many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        items = list(value) if many and isinstance(value, Iterable) else [value]
        if isinstance(value, set | frozenset):
            items.sort(key=str)
        return tuple(read_one(part) for item in items for part in split(item))

    return read


def block_size(value: object) -> int:
    size = _integer(value)
    if size is None or size < 16 or size & (size - 1):
        raise ValueError("expected a power of two of 16 or more, such as 32, 64 or 128.")
    return size


def pixel_range(value: object) -> Literal[1, 255]:
    top = _finite(value.removeprefix("0-") if isinstance(value, str) else value)
    if top not in (1, 255):
        raise ValueError("expected 1 (pixels from 0 to 1) or 255 (pixels from 0 to 255).")
    return 1 if top == 1 else 255


def image_size(value: object) -> tuple[int, int]:
    sides = _dimensions(value)
    if len(sides) not in (1, 2) or 0 in sides:
        raise ValueError("expected HEIGHTxWIDTH, such as 224x224.")
    return sides[0], sides[-1]


def input_shapes(value: object) -> dict[str, tuple[int, ...]]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        # Split at the last colon, since names such as "input:0" are common.
        pairs = [tuple(entry.rpartition(":")[::2]) for entry in several(text)(value)]
    shapes: dict[str, tuple[int, ...]] = {}
    for name, written in pairs:
        shape = _dimensions(written)
        if not name or not isinstance(name, str) or not shape:
            raise ValueError("expected an input's name and shape, such as images:1x3x224x224.")
        if shapes.setdefault(name, shape) != shape:
            raise ValueError(f"expected one shape for '{name}'.")
    return shapes


def byte_count(value: object) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmg]i?)?b?", str(value).strip().lower())
    count = int(Fraction(match[1]) * _BYTES[match[2] or ""]) if match else 0
    if count < 1:
        raise ValueError("expected a size such as 500KB, 25MB or 1.5GiB.")
    return count


def _dimensions(value: object) -> tuple[int, ...]:
    try:
        return several(whole(0), "xX,")(value)
    except ValueError:
        return ()


def _integer(value: object) -> int | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        return None
    try:
        return int(value)
    except ValueError:
        return None


def _finite(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
