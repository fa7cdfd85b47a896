"""Tables of numbers: one sample a row."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.numbers import decimal_mark, is_number, parse_number
from quantize_cli.data.formats.tables import LABEL_COLUMNS, Table, read_table
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample, column_key
from quantize_cli.data.shaping.conform import conform, fixed_size, show_inputs
from quantize_cli.data.shaping.features import feature_columns
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.lazy import Lazy, chain

_NAMES_SHOWN = 24


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    tables = [_open(path, context) for path in files]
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


def _samples(table: Table, context: Context) -> Sequence[Sample]:
    columns = _columns(table, context)
    used = [column for chosen in columns.values() for column in chosen]
    header = [name or "(unnamed)" for name in table.header or ()]
    if header:
        unused = [name for column, name in enumerate(header) if column not in used]
        context.notes.append(
            f"{table.path}: the columns fed are {_listed([header[column] for column in used])}"
            + (f"; not fed: {_listed(unused)}." if unused else ".")
        )
    cells = ((row.line, row.cells[column]) for row in table.rows for column in sorted(used))
    mark = decimal_mark(cells, table.path)
    values = {spec.name: _values(table, columns[spec.name], spec, mark) for spec in context.inputs}

    fed_labels = {header[c] for c in used if header and column_key(header[c]) in LABEL_COLUMNS}

    def sample(index: int) -> Sample:
        row = table.rows[index]
        where = f"{table.path}, line {row.line}"

        def feed() -> Feed:
            arrays = {s.name: values[s.name][index].reshape(_row_shape(s)) for s in context.inputs}
            return conform({name: a.copy() for name, a in arrays.items()}, context.inputs, where)

        unfed = {n: cell for n, cell in table.named(row).items() if n not in fed_labels}
        return Sample(where, feed, cells=unfed)

    return Lazy(len(table.rows), sample)


def _row_shape(spec: TensorSpec) -> tuple[int, ...]:
    """One row of the input; -1 stands for as many values as the table has."""
    rank = 2 if spec.shape is None else len(spec.shape)
    if rank < 2:
        return (fixed_size(spec, 0) or 1,) * rank
    sizes = [fixed_size(spec, axis) for axis in range(1, rank)]
    return 1, *(size or (1 if None in sizes[:axis] else -1) for axis, size in enumerate(sizes))


def _listed(names: Sequence[str]) -> str:
    if len(names) <= _NAMES_SHOWN:
        return ", ".join(names)
    return f"{', '.join(names[: _NAMES_SHOWN - 1])}, ... {names[-1]} ({len(names)} in all)"


def _columns(table: Table, context: Context) -> dict[str, list[int]]:
    """For each input, its columns: the one that has its name, or else all the features."""
    inputs = context.inputs
    named = {spec.name: table.find([spec.name]) for spec in inputs}
    if all(math.prod(_row_shape(spec)) == 1 for spec in inputs) and None not in named.values():
        return {name: [column] for name, column in named.items() if column is not None}
    if len(inputs) > 1:
        raise InputError(
            f"{table.path}: its columns cannot be matched to {show_inputs(inputs)}. "
            "Name one column after each input, or give --data INPUT=FILE for each."
        )
    (spec,) = inputs
    if table.header and spec.name in context.columns:
        return {spec.name: _like_the_first(table, *context.columns[spec.name])}
    features = feature_columns(table, spec, math.prod(_row_shape(spec)))
    if table.header:
        context.columns[spec.name] = table.path, [table.header[column] for column in features]
    return {spec.name: features}


def _like_the_first(table: Table, first: Path, names: Sequence[str]) -> list[int]:
    """The columns with these names, in their order. Repeats of a name keep theirs."""
    header = table.header or ()
    places: dict[str, list[int]] = defaultdict(list)
    exact = set(names) <= set(header)
    for column, name in enumerate(header):
        places[name if exact else column_key(name)].append(column)
    keys = [name if exact else column_key(name) for name in names]
    for name, key in zip(names, keys, strict=True):
        if len(places[key]) != keys.count(key):
            raise InputError(
                f"{table.path}: has {len(places[key])} columns named {name!r}, and {first} feeds "
                f"{keys.count(key)}. Give every table the same feature columns, in any order."
            )
    return [places[key].pop(0) for key in keys]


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
