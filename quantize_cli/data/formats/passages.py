"""The texts in a file: its lines, a column or a pair of columns, or a field of JSON Lines."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from quantize_cli.data.formats.conll import CONLL_SUFFIXES, read_conll
from quantize_cli.data.formats.numbers import is_number
from quantize_cli.data.formats.records import NEXT_ITEM, read_records
from quantize_cli.data.formats.tables import LABEL_COLUMNS, Table, read_table
from quantize_cli.data.formats.text_columns import USUAL_NAMES, text_columns
from quantize_cli.data.formats.text_files import numbered_lines, read_text
from quantize_cli.data.sample import Context
from quantize_cli.drivers.user_function import USERS_LOOP
from quantize_cli.errors import InputError


class Passage(NamedTuple):
    line: int
    texts: tuple[str, ...]
    cells: Mapping[str, str] | None = None
    columns: tuple[str, ...] = ("1",)


def read_passages(path: Path, context: Context) -> list[Passage]:
    suffix = path.suffix.lower()
    if suffix in (".txt", ".tsv", *CONLL_SUFFIXES) and (tagged := _from_conll(path, context)):
        return tagged
    if suffix == ".txt":
        lines = numbered_lines(read_text(path, context))
        is_table = len(lines) > 1 and all("\t" in line for _, line in lines)
        if not is_table or context.loop is USERS_LOOP:
            context.used.update(["text_column"] * (context.options.text_column == "1"))
            return [Passage(n, (line,)) for n, line in lines]
    passages = _from_json(path, context) if ".json" in suffix else _from_table(path, context)
    if empty := [passage.line for passage in passages if not any(passage.texts)]:
        context.warnings.append(
            f"{path}: {len(empty)} row(s) with no text were passed over, first on line {empty[0]}."
        )
    return [passage for passage in passages if any(passage.texts)]


def _from_conll(path: Path, context: Context) -> list[Passage]:
    sentences = read_conll(read_text(path, context))
    if sentences is None and path.suffix.lower() in CONLL_SUFFIXES:
        raise InputError(
            f"{path}: is not in CoNLL's format. Give each line a word, and its tag last, such as O "
            "or B-PER. End each sentence with an empty line."
        )
    return [
        Passage(line, (" ".join(words),), {"tags": NEXT_ITEM.join(tags)})
        for line, words, tags in sentences or ()
    ]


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


def _from_json(path: Path, context: Context) -> list[Passage]:
    records = read_records(path, context)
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
        for texts in _each_pair([cells[name].split(NEXT_ITEM) for name in chosen])
    ]


def _each_pair(lists: Sequence[Sequence[str]]) -> Iterator[tuple[str, ...]]:
    """A lone text, such as a query, goes with each of a list. Two lists go side by side."""
    for index in range(max(map(len, lists))):
        yield tuple(texts[index % len(texts)] for texts in lists)
