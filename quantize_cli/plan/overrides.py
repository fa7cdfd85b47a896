"""The overrides file: fixed ranges, shared scales and the precision of single nodes."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantize_cli.errors import InputError, is_hidden
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.support.files import MAX_CONFIG_BYTES, parse_toml, read_limited

VERSION = 1
_KEYS = ("version", "share", "precision", "range")


@dataclass(frozen=True)
class Overrides:
    label: str = "overrides"
    precision: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    share: tuple[tuple[str, ...], ...] = ()

    @property
    def tensors(self) -> list[str]:
        return [*self.ranges, *(name for group in self.share for name in group)]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.label}: {problem}")


def read_overrides(path: Path | None) -> Overrides:
    if path is None:
        return Overrides()
    try:
        return _parse(parse_toml(read_limited(path, MAX_CONFIG_BYTES)), str(path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: not a valid overrides file: {error}. `quantize analyze` writes one to "
            "start from."
        ) from error


def _parse(table: dict[str, Any], label: str) -> Overrides:
    if unknown := [key for key in table if key not in _KEYS]:
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(_KEYS)}")
    if table.get("version", VERSION) != VERSION:
        raise ValueError(f"it has version {table['version']}, and this release reads {VERSION}")
    precision, ranges, share = (
        _typed(table.get(key, kind()), kind, key)
        for key, kind in (("precision", dict), ("range", dict), ("share", list))
    )
    for name, value in precision.items():
        if not isinstance(value, str) or value not in PRECISIONS:
            raise ValueError(
                f"the precision of {name!r} must be one of {', '.join(PRECISIONS)} "
                "(put a name that has dots in quotes)"
            )
    groups = tuple(
        tuple(_typed(name, str, "each name in share") for name in _typed(g, list, "a share group"))
        for g in share
    )
    return Overrides(label, precision, {k: _range(k, v) for k, v in ranges.items()}, groups)


def _typed(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        words: dict[type, str] = {dict: "a table", list: "a list", str: "a string"}
        raise ValueError(f"{what} must be {words[kind]}")
    return value


def _range(name: str, value: Any) -> tuple[float, float]:
    match value:
        case [int() | float() as low, int() | float() as high] if 0 < high - low < math.inf:
            return float(low), float(high)
    raise ValueError(f"the range of {name!r} must be [low, high], finite and with low < high")


def overrides_text(overrides: Overrides, comments: Mapping[str, str]) -> str:
    """A file that `read_overrides` reads back, with a comment after some precisions."""
    lines = [f"version = {VERSION}", f"share = {_literal(overrides.share)}", "", "[precision]"]
    for name, precision in overrides.precision.items():
        comment = f"  # {comments[name]}" if name in comments else ""
        lines.append(f"{_literal(name)} = {_literal(precision)}{comment}")
    lines += ["", "[range]"]
    lines += [f"{_literal(name)} = {_literal(ends)}" for name, ends in overrides.ranges.items()]
    return "\n".join(lines) + "\n"


def _literal(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "".join(f"\\U{ord(c):08x}" if is_hidden(c) else c for c in text)
