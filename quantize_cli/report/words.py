"""Names and figures as people read them, the same in every format."""

import math
from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str], limit: int | None) -> str:
    if limit is None or len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"


def file_size(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if size >= 0.9995 * factor:
            return f"{_three_digits(max(size / factor, 1))} {unit}"
    return f"{size} B"


def duration(milliseconds: float) -> str:
    if milliseconds >= 999.5:
        return f"{_three_digits(max(milliseconds / 1000, 1))} s"
    return f"{_three_digits(milliseconds)} ms"


def _three_digits(value: float) -> str:
    return f"{value:#.3g}" if value < 99.95 else f"{value:,.0f}"


def decibels(value: float) -> str:
    if math.isnan(value):
        return "no evidence"
    return "exact" if value >= 200 else f"{value:.1f} dB"


def percent(share: float) -> str:
    """Only a whole share reads as 100%."""
    return "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def times(ratio: float, above: str, below: str) -> str:
    """A ratio from whichever side makes it at least 1: "2.00x faster", "2.00x slower"."""
    return f"{1 / ratio:.2f}x {below}" if 0 < ratio < 1 else f"{ratio:.2f}x {above}"
