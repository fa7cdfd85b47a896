"""The texts in a file: its lines, a column or a pair of columns, or a field of JSON Lines."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantize_cli.data.formats.numbers import is_number
from quantize_cli.data.formats.tables import LABEL_COLUMNS, Table, read_table
from quantize_cli.data.formats.text_columns import USUAL_NAMES, text_columns
from quantize_cli.data.formats.text_files import numbered_lines, read_text
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError

MAX_JSON_DEPTH = 100

_NEXT_TEXT = "\x1f"  # Between the strings of a JSON list, each of which makes a sample.


class Passage(NamedTuple):
    line: int
    texts: tuple[str, ...]
    cells: Mapping[str, str] | None = None
    columns: tuple[str, ...] = ("1",)


def read_passages(path: Path, context: Context) -> list[Passage]:
    suffix = path.suffix.lower()
    if suffix == ".txt":
        lines = numbered_lines(read_text(path, context))
        is_table = len(lines) > 1 and all("\t" in line for _, line in lines)
        if not is_table or context.loop == "user":
            context.used.update(["text_column"] * (context.options.text_column == "1"))
            return [Passage(n, (line,)) for n, line in lines]
    passages = _from_json_lines(path, context) if suffix == ".jsonl" else _from_table(path, context)
    if empty := [passage.line for passage in passages if not any(passage.texts)]:
        context.warnings.append(
            f"{path}: {len(empty)} row(s) with no text were passed over, first on line {empty[0]}."
        )
    return [passage for passage in passages if any(passage.texts)]


def _from_table(path: Path, context: Context) -> list[Passage]:
    asked = context.options.text_column
    names = [*USUAL_NAMES, *LABEL_COLUMNS]
    table = read_table(path, context, [*names, *([asked, *asked.split(",")] if asked else [])])
    if table.header is None:
        table = _name_columns(table, context)
    rows = [table.named(row) for row in table.rows]
    chosen = tuple(text_columns(table.header or (), rows, path, context))
    for name in chosen:
        table.find([name])  # Refuses a name that two columns have.
    return [
        Passage(row.line, tuple(cells[name] for name in chosen), cells, chosen)
        for row, cells in zip(table.rows, rows, strict=True)
    ]


def _name_columns(table: Table, context: Context) -> Table:
    """No name was recognised: a first row is a header if only it lacks numbers, or phrases."""
    for is_data in (is_number, lambda cell: table.width > 1 and " " in cell):
        first, *rest = (any(map(is_data, row.cells)) for row in table.rows[:20])
        if not first and rest and all(rest) and not any(map(is_number, table.rows[0].cells)):
            return table.with_header()
    context.notes.append(f"{table.path}: no header was recognised, so every row is a sample.")
    return Table(table.path, tuple(str(i + 1) for i in range(table.width)), table.rows)


def _from_json_lines(path: Path, context: Context) -> list[Passage]:
    records = [
        (number, _record(line, f"{path}, line {number}"))
        for number, line in numbered_lines(read_text(path, context))
    ]
    if not records:
        return []
    fields = list(dict.fromkeys(name for _, cells in records for name in cells))
    chosen = tuple(text_columns(fields, [cells for _, cells in records], path, context))
    for number, cells in records:
        if missing := [name for name in chosen if name not in cells]:
            raise InputError(
                f"{path}, line {number}: has no text in {missing[0]!r}. Add it, or remove the line."
            )
    return [
        Passage(number, texts, cells, chosen)
        for number, cells in records
        for texts in _each_pair([cells[name].split(_NEXT_TEXT) for name in chosen])
    ]


def _each_pair(lists: Sequence[Sequence[str]]) -> Iterator[tuple[str, ...]]:
    """A lone text, such as a query, goes with each of a list. Two lists go side by side."""
    for index in range(max(map(len, lists))):
        yield tuple(texts[index % len(texts)] for texts in lists)


def _record(line: str, where: str) -> dict[str, str]:
    """The line's strings, lists of strings and numbers, with nested objects under dotted names."""
    try:
        value = json.loads(line)
        if not isinstance(value, str | dict):
            raise ValueError("it is not an object or a string")
        cells = _flatten({"text": value} if isinstance(value, str) else value, "", 0)
        "".join(cells.values()).encode()  # An escaped half of a surrogate pair is not text.
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: is not a JSON record ({error}). Write one object a line, such as "
            f'{{"text": "..."}}, at most {MAX_JSON_DEPTH} levels deep.'
        ) from error
    return cells


def _flatten(record: dict[str, Any], prefix: str, depth: int) -> dict[str, str]:
    if depth == MAX_JSON_DEPTH:
        raise ValueError("it is nested too deeply")
    cells: dict[str, str] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            cells |= _flatten(value, f"{prefix}{name}.", depth + 1)
        elif isinstance(value, list):
            texts = [x.get("text") if isinstance(x, dict) else x for x in value]
            if texts and all(isinstance(text, str) for text in texts):
                cells[prefix + name] = _NEXT_TEXT.join(map(str, texts))
        else:
            cells[prefix + name] = "" if value is None else str(value).strip()
    return cells
