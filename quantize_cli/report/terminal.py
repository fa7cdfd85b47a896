"""Aligned, optionally coloured lines. Every cell is made printable here."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence

from quantize_cli.errors import printable
from quantize_cli.report.summary import Row, Tone

_CODES = {"good": "32", "warn": "33", "bad": "31", "plain": ""}
_LABEL_WIDTH = 10


def paint(text: str, tone: Tone, color: bool, *, bold: bool = False) -> str:
    codes = ";".join(filter(None, ["1" if bold else "", _CODES[tone]]))
    return f"\x1b[{codes}m{text}\x1b[0m" if color and codes else text


def labelled(rows: Iterable[Row], color: bool = False) -> list[str]:
    """A label is shown once for a run of rows that share it."""
    lines, previous = [], None
    for row in rows:
        label = ("" if row.label == previous else row.label).ljust(_LABEL_WIDTH)
        text = paint(printable(row.text), row.tone, color)
        lines.append(f"  {paint(label, row.tone, color, bold=True)}  {text}")
        previous = row.label
    return lines


def table(
    header: Sequence[str], body: Iterable[Sequence[str]], *, numeric: Collection[int] = ()
) -> list[str]:
    """Columns whose index is in `numeric` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *body)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(index: int, cell: str) -> str:
        gap = " " * (widths[index] - _width(cell))
        return gap + cell if index in numeric else cell + gap

    return ["  ".join(pad(*item) for item in enumerate(row)).rstrip() for row in cells]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)
