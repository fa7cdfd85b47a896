"""Delimited text as spreadsheets save it: the delimiter, titles and the header are found."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from quantize_cli.data.formats.numbers import is_number
from quantize_cli.data.formats.text_files import read_text
from quantize_cli.data.sample import Context, column_key
from quantize_cli.errors import InputError
from quantize_cli.support.files import reading

LABEL_COLUMNS = ("label", "labels", "class", "classid", "classindex", "target", "category")
INDEX_COLUMNS = ("", "id", "idx", "index", "unnamed0")
MAX_CELL_CHARACTERS = 1 << 20

_TOTALS = ("total", "totals", "grandtotal")
_MAX_TITLE_ROWS = 20  # Looking further risks taking data for a title.
_SNIFFED_ROWS = 200  # More find the delimiter more surely, and more slowly.
_SNIFFED_CHARACTERS = 1 << 18
_DELIMITERS = "\t;|,"
_OPEN_QUOTE = re.compile(r'(?<![^\t\n]) *"(?!(?:[^"\t]|"")*"(?![^\t\n]))')
"""A sentence that begins with a quotation. A file with one does not quote its cells."""


class TableRow(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    header: tuple[str, ...] | None
    rows: Sequence[TableRow]

    @property
    def width(self) -> int:
        return len(self.header or self.rows[0].cells)

    def find(self, names: Sequence[str]) -> int | None:
        """The column with the first of these names that occurs."""
        keys = [column_key(name) for name in self.header or ()]
        for name in map(column_key, names):
            if keys.count(name) > 1:
                raise InputError(f"{self.path}: two columns are named {name!r}. Rename one.")
            if name in keys:
                return keys.index(name)
        return None

    def named(self, row: TableRow) -> dict[str, str]:
        return dict(zip(self.header or (), row.cells, strict=False))

    def with_header(self) -> Table:
        """The table with its first row taken as the header."""
        return replace(self, header=tuple(self.rows[0].cells), rows=self.rows[1:])


def read_table(path: Path, context: Context, names: Collection[str]) -> Table:
    """Rows of equal width. An early row that holds one of `names` is the header."""
    known = {column_key(name) for name in names} - {""}
    rows = _parse(read_text(path, context), path, known)
    if not rows:
        raise InputError(f"{path}: has no rows. Give a file with one sample a row.")
    start, has_header = _find_start(rows, known)
    if start:
        context.notes.append(f"{path}: what is above line {rows[start].line} was taken as a title.")
    table = Table(path, None, _squared(rows[start:], path))
    if not has_header:
        return table
    body = [row for row in table.rows[1:] if row.cells != table.rows[0].cells]
    if len(body) < len(table.rows) - 1:
        context.notes.append(f"{path}: repeats of the header were passed over.")
    if len(body) > 1 and column_key(body[-1].cells[0]) in _TOTALS:
        context.notes.append(f"{path}: line {body.pop().line} was taken as a row of totals.")
    return replace(table.with_header(), rows=body)


def _parse(text: str, path: Path, known: set[str]) -> list[TableRow]:
    first = text.lstrip().partition("\n")[0]
    if hint := re.fullmatch(r'"?sep=(.)"?', first):  # Excel's way to name the delimiter.
        return _rows(text.replace(first, "", 1), hint[1], path)
    # Under the name of a lone column, commas are punctuation.
    is_lone = column_key(first) in known and not set(first) & set(_DELIMITERS)
    return _rows(text, "\0" if is_lone else _delimiter(text, path) or "\0", path)


def _delimiter(text: str, path: Path) -> str | None:
    """From the scores, since clevercsv's sniffer gives no dialect at all where two tie."""
    from clevercsv import consistency, dialect, exceptions  # Slow, and most runs read no table.

    start = "\n".join(text[:_SNIFFED_CHARACTERS].split("\n")[:_SNIFFED_ROWS])
    dialects = [dialect.SimpleDialect(d, q, "") for d in ("", *_DELIMITERS) for q in ('"', "")]
    with reading(path, "a table", exceptions.Error):
        scores = consistency.ConsistencyDetector().compute_consistency_scores(start, dialects)
    return max(dialects, key=lambda one: scores[one].Q or 0).delimiter


def _rows(text: str, delimiter: str, path: Path) -> list[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    is_plain = delimiter in "\t\0" and _OPEN_QUOTE.search(text)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(TableRow(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: is not valid CSV ({error}). Close each quote, double the "
            f"quotes inside a cell, and keep cells under {MAX_CELL_CHARACTERS:,} characters."
        ) from error
    return [row for row in rows if any(row.cells)]


def _find_start(rows: Sequence[TableRow], known: set[str]) -> tuple[int, bool]:
    """The first row below any title, and whether it is known to be the header."""
    lengths = Counter(_filled_length(row) for row in rows[:_SNIFFED_ROWS])
    width = max(lengths, key=lambda length: (lengths[length], length))
    top = rows[:_MAX_TITLE_ROWS]
    for index, row in enumerate(top):
        if _filled_length(row) >= width and known.intersection(map(column_key, row.cells)):
            return index, True
        if all(is_number(cell) for cell in row.cells if cell) or is_number(row.cells[-1]):
            break
        if index >= 3 and _filled_length(row) == width:
            break
    for index, row in enumerate(top):
        is_data = all(is_number(cell) for cell in row.cells if cell)
        if is_data or (_filled_length(row) == width and not row.cells[0].startswith("# ")):
            return index, False
    return 0, False


def _filled_length(row: TableRow) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell)


def _squared(rows: Sequence[TableRow], path: Path) -> list[TableRow]:
    """Rows of one width, without the columns that are empty throughout."""
    width = _filled_length(rows[0])
    for row in rows:
        if len(row.cells) < width or _filled_length(row) > len(rows[0].cells):
            raise InputError(
                f"{path}, line {row.line}: has {len(row.cells)} cell(s), but line {rows[0].line} "
                f"has {width}. Mend or remove that line, and quote cells that hold the delimiter. "
                "For one text a line, name the file .txt."
            )
    size = len(rows[0].cells)
    padded = [row.cells + [""] * (size - len(row.cells)) for row in rows]
    used = [column for column in range(size) if any(cells[column] for cells in padded)]
    return [
        TableRow(r.line, [cells[c] for c in used]) for r, cells in zip(rows, padded, strict=True)
    ]
