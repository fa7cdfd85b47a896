"""Tables of numbers: one sample a row."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.numbers import decimal_mark, is_number, parse_number
from quantize_cli.data.formats.tables import (
    INDEX_COLUMNS,
    LABEL_COLUMNS,
    Table,
    column_key,
    read_table,
)
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.shaping.conform import conform, fixed_size, show_inputs
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.lazy import Lazy, chain


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    tables = [_open(path, context) for path in files]
    headed = [table for table in tables if table.header]
    for table in headed[1:]:
        if _feature_names(table) != _feature_names(headed[0]) and len(context.inputs) == 1:
            raise InputError(
                f"{table.path}: its columns are not those of {headed[0].path}. "
                "Give every file the same columns in the same order."
            )
    return chain([_samples(table, context) for table in tables if table.rows])


def _open(path: Path, context: Context) -> Table:
    table = read_table(path, context, [*LABEL_COLUMNS, *(spec.name for spec in context.inputs)])
    if table.header:
        return table
    first = table.rows[0].cells
    counted = [str(index) for index in range(len(first))]
    if len(first) > 2 and first in (counted, ["", *counted[:-1]]):
        context.notes.append(f"{path}: the row 0, 1, 2... was taken as a header of column numbers.")
        return table.with_header()
    words = sum(bool(cell) and not is_number(cell) for cell in first)
    return table.with_header() if words > sum(map(is_number, first)) else table


def _feature_names(table: Table) -> list[str]:
    keys = map(column_key, table.header or ())
    return [key for key in keys if key not in (*LABEL_COLUMNS, *INDEX_COLUMNS)]


def _samples(table: Table, context: Context) -> Sequence[Sample]:
    columns = _columns(table, context.inputs)
    used = {column for chosen in columns.values() for column in chosen}
    if unused := [
        name or "(unnamed)" for i, name in enumerate(table.header or ()) if i not in used
    ]:
        context.notes.append(f"{table.path}: columns that are not fed: {', '.join(unused[:8])}.")
    if table.header and len(columns) < len(used):
        first, last = table.header[min(used)], table.header[max(used)]
        context.notes.append(f"Columns are fed in the file's order, from {first} to {last}.")
    cells = ((row.line, row.cells[column]) for row in table.rows for column in sorted(used))
    mark = decimal_mark(cells, table.path)
    values = {spec.name: _values(table, columns[spec.name], spec, mark) for spec in context.inputs}

    def sample(index: int) -> Sample:
        row = table.rows[index]
        where = f"{table.path}, line {row.line}"

        def feed() -> Feed:
            arrays = {s.name: values[s.name][index].reshape(_row_shape(s)) for s in context.inputs}
            return conform({name: a.copy() for name, a in arrays.items()}, context.inputs, where)

        return Sample(where, feed, cells=table.named(row))

    return Lazy(len(table.rows), sample)


def _row_shape(spec: TensorSpec) -> tuple[int, ...]:
    """One row of the input; -1 stands for as many values as the table has."""
    rank = 2 if spec.shape is None else len(spec.shape)
    if rank < 2:
        return (fixed_size(spec, 0) or 1,) * rank
    sizes = [fixed_size(spec, axis) for axis in range(1, rank)]
    return 1, *(size or (1 if None in sizes[:axis] else -1) for axis, size in enumerate(sizes))


def _columns(table: Table, inputs: Sequence[TensorSpec]) -> dict[str, list[int]]:
    """For each input, its columns: the one that has its name, or else all the features."""
    named = {spec.name: table.find([spec.name]) for spec in inputs}
    if all(math.prod(_row_shape(spec)) == 1 for spec in inputs) and None not in named.values():
        return {name: [column] for name, column in named.items() if column is not None}
    if len(inputs) > 1:
        raise InputError(
            f"{table.path}: its columns cannot be matched to {show_inputs(inputs)}. "
            "Name one column after each input, or give --data INPUT=FILE for each."
        )
    keys = [column_key(name) for name in table.header or ()]
    skipped = {i for i, key in enumerate(keys) if key in (*LABEL_COLUMNS, *INDEX_COLUMNS)}
    wanted = math.prod(_row_shape(inputs[0]))
    if "y" in keys and table.width - len(skipped) == wanted + 1:
        skipped.add(keys.index("y"))
    features = [column for column in range(table.width) if column not in skipped]
    numeric = [c for c in features if any(is_number(row.cells[c]) for row in table.rows)]
    if len(numeric) == wanted:
        features = numeric
    if not features or (len(features) != wanted if wanted > 0 else len(features) % wanted):
        raise InputError(
            f"{table.path}: has {len(features)} feature column(s), but input {show_inputs(inputs)} "
            f"takes {abs(wanted)} a row. Keep only the features, and columns named label or id."
        )
    return {inputs[0].name: features}


def _values(table: Table, columns: Sequence[int], spec: TensorSpec, mark: str) -> Array:
    if spec.dtype.kind in "OSU":
        return np.array([[row.cells[column] for column in columns] for row in table.rows], object)
    values = np.empty((len(table.rows), len(columns)))
    for index, row in enumerate(table.rows):
        numbers = [parse_number(row.cells[column], mark) for column in columns]
        if None in numbers:
            column = columns[numbers.index(None)]
            raise InputError(
                f"{table.path}, line {row.line}, column {column + 1}: {row.cells[column]!r} is not "
                f"a number (the file's decimal mark is {mark!r}). Correct it, or remove the row."
            )
        values[index] = numbers
    return values


READER = Reader("table", (".csv", ".tsv"), read)
