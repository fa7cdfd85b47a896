"""The texts in a file: its lines, a column or a pair of columns, or a field of JSON Lines."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantize_cli.data.formats.numbers import is_number
from quantize_cli.data.formats.tables import (
    INDEX_COLUMNS,
    LABEL_COLUMNS,
    Table,
    column_key,
    read_table,
)
from quantize_cli.data.formats.text_files import numbered_lines, read_text
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError

MAX_JSON_DEPTH = 100

# Tried in order.
_TEXT_COLUMNS = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("query", "passage"),
    *((name,) for name in ("text", "sentence", "content", "prompt", "review", "question", "query")),
)


class Passage(NamedTuple):
    line: int
    texts: tuple[str, ...]
    cells: Mapping[str, str] | None = None


def read_passages(path: Path, context: Context) -> list[Passage]:
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return [Passage(n, (line,)) for n, line in numbered_lines(read_text(path, context))]
    passages = _from_json_lines(path, context) if suffix == ".jsonl" else _from_table(path, context)
    if empty := [passage.line for passage in passages if not any(passage.texts)]:
        context.warnings.append(
            f"{path}: {len(empty)} row(s) with no text were passed over, first on line {empty[0]}."
        )
    return [passage for passage in passages if any(passage.texts)]


def _from_table(path: Path, context: Context) -> list[Passage]:
    asked = context.options.text_column
    names = [*(name for names in _TEXT_COLUMNS for name in names), *LABEL_COLUMNS]
    table = read_table(path, context, [*names, *([asked, *asked.split(",")] if asked else [])])
    if table.header is None:
        table = _name_columns(table, context)
    rows = [table.named(row) for row in table.rows]
    chosen = _text_columns(table.header or (), rows, path, context)
    for name in chosen:
        table.find([name])  # Refuses a name that two columns have.
    return [
        Passage(row.line, tuple(cells[name] for name in chosen), cells)
        for row, cells in zip(table.rows, rows, strict=True)
    ]


def _name_columns(table: Table, context: Context) -> Table:
    """No name was recognised: a first row with no number above rows with one is a header."""
    first, *rest = (any(map(is_number, row.cells)) for row in table.rows[:20])
    if not first and rest and all(rest):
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
    chosen = _text_columns(fields, [cells for _, cells in records], path, context)
    for number, cells in records:
        if missing := [name for name in chosen if name not in cells]:
            raise InputError(
                f"{path}, line {number}: has no text in {missing[0]!r}. Add it, or remove the line."
            )
    return [Passage(n, tuple(cells[name] for name in chosen), cells) for n, cells in records]


def _record(line: str, where: str) -> dict[str, str]:
    """The line's strings and numbers, with nested objects under dotted names."""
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
        elif not isinstance(value, list):
            cells[prefix + name] = "" if value is None else str(value).strip()
    return cells


def _text_columns(
    names: Sequence[str], rows: Sequence[Mapping[str, str]], path: Path, context: Context
) -> list[str]:
    by_key = {column_key(name): name for name in names}
    listed = ", ".join(names[:12]) or "none with text"
    if asked := context.options.text_column:
        parts = [asked] if asked in names else asked.split(",")
        found = [part if part in names else by_key.get(column_key(part)) for part in parts]
        if None in found or len(found) > 2:
            raise InputError(
                f"{path}: has no column {asked!r}. Give --text-column one or two of: {listed}."
            )
        return [name for name in found if name is not None]
    usual = next((keys for keys in _TEXT_COLUMNS if by_key.keys() >= set(keys)), ())
    chosen = [by_key[key] for key in usual] or [
        name
        for name in names
        if column_key(name) not in (*LABEL_COLUMNS, *INDEX_COLUMNS)
        and not all(is_number(row.get(name) or "0") for row in rows[:200])
    ]
    if not usual and len(chosen) != 1:
        raise InputError(
            f"{path}: it is not clear which column holds the text. "
            f"Give --text-column NAME, or FIRST,SECOND for pairs, from: {listed}."
        )
    if len(names) > 1:
        context.notes.append(f"{path}: text is from column {' paired with '.join(chosen)}.")
    return chosen
