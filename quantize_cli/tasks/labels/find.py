"""The label of each evaluation sample: from a file, a column, or the name of its folder."""

import itertools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from quantize_cli.data.formats.npy import open_npy
from quantize_cli.data.formats.numbers import is_number
from quantize_cli.data.formats.tables import INDEX_COLUMNS, LABEL_COLUMNS, Table, read_table
from quantize_cli.data.sample import Context, Sample, column_key
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError

_LABELS = (*LABEL_COLUMNS, "y", "score")
_NO_LABEL = ("", "nan", "inf", "-inf", "infinity", "#n/a", "n/a")
FILE_COLUMNS = (
    "file",
    "filename",
    "filepath",
    "path",
    "image",
    "imagepath",
    "imageid",
    "audio",
    "name",
)


@dataclass(frozen=True)
class Labels:
    origin: str
    by_sample: Sequence[Sequence[str]]
    """For each sample of the pool, a label for each of its rows."""
    from_folders: bool = False


def find_labels(
    pool: Pool, context: Context, columns: Sequence[str] = _LABELS, may_be_empty: bool = False
) -> Labels | None:
    """Those that --labels names, or else those that the data holds. `columns` may hold them."""
    path = context.options.labels
    if path is None:
        return _from_cells(pool, may_be_empty) or _from_folders(pool, pool.folders)
    if path.is_dir():
        found = _from_folders(pool, [path])
        if found is None:
            raise InputError(
                f"--labels {path}: the evaluation samples are not in two or more folders under "
                "it. Put each in a folder named for its class, or give a CSV of file,label."
            )
        return found
    if path.suffix.lower() == ".npy":
        values = open_npy(path)[...]
        if values.size != len(values if values.ndim else ()):
            raise InputError(f"{path}: has shape {values.shape}. Save one label for each sample.")
        labels = [str(value) for value in values.ravel().tolist()]
        for index, label in enumerate(labels):
            _require(label, f"{path}[{index}]")
        return _by_position(labels, pool, path)
    own = _from_cells(pool, may_be_empty) if pool.holds(path) else None
    return own or _from_table(
        read_table(path, context, (*columns, *FILE_COLUMNS)), columns, pool, context, may_be_empty
    )


def members_of(pool: Pool) -> Iterator[Sample]:
    return (member for sample in pool.samples for member in sample.parts or [sample])


def _grouped(labels: Sequence[str], pool: Pool) -> list[list[str]]:
    rest = iter(labels)
    counts = (sum(member.rows for member in sample.parts or [sample]) for sample in pool.samples)
    return [list(itertools.islice(rest, count)) for count in counts]


def _from_cells(pool: Pool, may_be_empty: bool) -> Labels | None:
    first = {column_key(name): name for name in pool.samples[0].cells or ()}
    column = next((first[key] for key in _LABELS if key in first), None)
    if column is None:
        return None
    labels = []
    for member in members_of(pool):
        labels.append((member.cells or {}).get(column, ""))
        if not may_be_empty:
            _require(labels[-1], member.where)
    return Labels(f"column {column} of {pool.origin}", _grouped(labels, pool))


def _require(label: str, where: str) -> None:
    if label.casefold() in _NO_LABEL:
        raise InputError(f"{where}: has no label. Add one, or remove the row.")


def _from_folders(pool: Pool, roots: Sequence[Path]) -> Labels | None:
    tops = [Path(os.path.abspath(root)) for root in roots]
    labels = []
    for member in members_of(pool):
        if member.file is None:
            return None
        folder = Path(os.path.abspath(member.file)).parent
        top = next((top for top in tops if top in folder.parents), None)
        if top is None:
            return None
        labels += [folder.relative_to(top).parts[0]] * member.rows
    if len(set(labels)) < 2:
        return None
    return Labels(f"the folders of {pool.origin}", _grouped(labels, pool), from_folders=True)


def _by_position(labels: Sequence[str], pool: Pool, path: Path) -> Labels:
    rows = sum(member.rows for member in members_of(pool))
    if len(labels) != rows:
        raise InputError(
            f"{path}: has {len(labels)} labels for the {rows} evaluation samples in "
            f"{pool.origin}. Give one for each, in order, or rows of file,label."
        )
    return Labels(str(path), _grouped(labels, pool))


def _from_table(
    table: Table, columns: Sequence[str], pool: Pool, context: Context, may_be_empty: bool
) -> Labels:
    table = _split_at_spaces(table)
    label, key = _label_columns(table, columns)
    for row in () if may_be_empty else table.rows:
        _require(row.cells[label], f"{table.path}, line {row.line}")
    first, last = pool.samples[0], pool.samples[-1]
    if key is not None and table.header and table.header[key] in (first.cells or ()):
        return _by_cell(table, key, label, pool)
    if key is not None and first.file and (first.file != last.file or len(pool.samples) == 1):
        return _by_file(table, key, label, pool, context)
    rows = table.rows
    if table.header is None and len(rows) > 1:
        rows = rows[int(is_number(rows[1].cells[label]) and not is_number(rows[0].cells[label])) :]
    if key is not None:
        by_number = {row.cells[key]: row for row in rows}
        counts = ([str(n + start) for n in range(len(rows))] for start in (0, 1))
        if order := next((c for c in counts if by_number.keys() == set(c)), None):
            rows = [by_number[number] for number in order]
        context.notes.append(f"{table.path}: labels were matched to samples by position.")
    return _by_position([row.cells[label] for row in rows], pool, table.path)


def _by_cell(table: Table, key: int, label: int, pool: Pool) -> Labels:
    """The data's rows and the labels share a column, such as an id."""
    column = (table.header or ())[key]
    known: dict[str, set[str]] = defaultdict(set)
    for row in table.rows:
        known[row.cells[key]].add(row.cells[label])
    labels: list[str] = []
    for member in members_of(pool):
        found = known[(member.cells or {}).get(column, "")]
        if len(found) != 1:
            raise InputError(
                f"{table.path}: has {len(found)} labels for the {column} of {member.where}. "
                "Give exactly one."
            )
        labels += found
    return Labels(str(table.path), _grouped(labels, pool))


def _split_at_spaces(table: Table) -> Table:
    """Lists in the style `cat.jpg 3`."""
    if table.header or table.width > 1:
        return table
    rows = [row._replace(cells=row.cells[0].rsplit(None, 1)) for row in table.rows]
    listed = all(len(row.cells) == 2 and row.cells[1].isdecimal() for row in rows)
    return Table(table.path, None, rows) if listed else table


def _label_columns(table: Table, columns: Sequence[str]) -> tuple[int, int | None]:
    """The column of labels, and the one that says whose they are."""
    label, key = table.find(columns), table.find((*FILE_COLUMNS, *INDEX_COLUMNS[::-1]))
    if table.width == 2 or (table.width == 1 and key is None):
        label = table.width - 1 - (key == 1) if label is None else label
        return label, 1 - label if table.width == 2 else None
    if label is None:
        raise InputError(
            f"{table.path}: it is not clear which column holds the labels. "
            "Add a header that names the columns file and label."
        )
    return label, key


def _by_file(table: Table, key: int, label: int, pool: Pool, context: Context) -> Labels:
    by_name: dict[str, list[tuple[PurePosixPath, str]]] = defaultdict(list)
    for row in table.rows:
        listed = comparable(row.cells[key])
        by_name[listed.name].append((listed, row.cells[label]))
    owners: dict[PurePosixPath, Path | None] = {}
    labels = []
    for member in members_of(pool):
        listed, value = _look_up(member, by_name, table.path)
        if owners.setdefault(listed, member.file) != member.file:
            raise InputError(
                f"{table.path}: {listed} could be {owners[listed]} or {member.file}. "
                "List each file with its folder."
            )
        labels += [value] * member.rows
    if unused := len(table.rows) - len(owners):
        context.notes.append(f"{table.path}: {unused} row(s) matched no evaluation file.")
    return Labels(str(table.path), _grouped(labels, pool))


def comparable(path: str) -> PurePosixPath:
    """Windows has its own separator, and macOS its own way to store accents."""
    return PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _look_up(
    sample: Sample, by_name: dict[str, list[tuple[PurePosixPath, str]]], path: Path
) -> tuple[PurePosixPath, str]:
    """Of the rows with this file's name, the one that shares most of its folders."""
    file = comparable(os.path.abspath(sample.file or ""))
    rows = by_name.get(file.name) or by_name.get(file.stem)
    if not rows:
        raise InputError(f"{path}: has no label for {sample.where}. Add a row, or remove the file.")

    def shared(listed: PurePosixPath) -> int:
        folders = zip(listed.parts[-2::-1], file.parts[-2::-1], strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], folders))

    most = max(shared(listed) for listed, _ in rows)
    best = [(listed, value) for listed, value in rows if shared(listed) == most]
    if len({value for _, value in best}) > 1:
        raise InputError(f"{path}: gives {sample.where} different labels. Keep one row for it.")
    return best[0]
