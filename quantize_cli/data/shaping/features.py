"""Which columns of a table are the model's features, and which are labels or ids."""

from quantize_cli.data.formats.numbers import is_number
from quantize_cli.data.formats.tables import INDEX_COLUMNS, LABEL_COLUMNS, Table
from quantize_cli.data.sample import column_key
from quantize_cli.data.shaping.conform import show_inputs
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import TensorSpec

_MAY_BE_FEATURES = ("category", "class", "classid", "classindex")
"""Names that a label often has, and so does an ordinary feature."""


def feature_columns(table: Table, spec: TensorSpec, wanted: int) -> list[int]:
    """`wanted` is their number or, if negative, what their number must be a multiple of."""
    keys = [column_key(name) for name in table.header or ()]
    takes_words = spec.dtype.kind in "OSU"
    numeric = {c for c in range(table.width) if any(is_number(row.cells[c]) for row in table.rows)}
    skipped = {i for i, key in enumerate(keys) if key in (*LABEL_COLUMNS, *INDEX_COLUMNS)}
    doubtful = [
        i for i in sorted(skipped) if keys[i] in _MAY_BE_FEATURES and (i in numeric or takes_words)
    ]
    spare = table.width - len(skipped) - wanted
    if "y" in keys and 1 in (spare, spare + len(doubtful)):  # Otherwise it is a coordinate.
        skipped.add(keys.index("y"))
    sure = [column for column in range(table.width) if column not in skipped]
    has_label = any(keys[i] in (*LABEL_COLUMNS, "y") for i in skipped.difference(doubtful))

    def fitting(columns: list[int]) -> list[int] | None:
        numbers = [column for column in columns if column in numeric]
        columns = numbers if len(numbers) == wanted else columns
        fits = len(columns) == wanted if wanted > 0 else columns and not len(columns) % wanted
        return columns if fits else None

    without, including = fitting(sure), fitting(sorted([*sure, *doubtful]))
    if including and (has_label or not without):
        return including
    if not without:
        raise InputError(
            f"{table.path}: has {len(sure)} feature column(s), but input {show_inputs([spec])} "
            f"takes {abs(wanted)} a row. Keep only the features, and columns named label or id."
        )
    # A label comes last or, as `class`, first. From elsewhere it may push the real one in.
    odd = [i for i in doubtful if i < without[-1] and (i > without[0] or keys[i] == "category")]
    if odd and not has_label and table.header:
        raise InputError(
            f"{table.path}: input {show_inputs([spec])} takes all its columns but one, and the "
            f"label could be {table.header[odd[0]]!r} or {table.header[without[-1]]!r}. "
            "Rename the one that is not a feature to label, or remove it."
        )
    return without
