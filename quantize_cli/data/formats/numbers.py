"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable
from pathlib import Path

from quantize_cli.errors import InputError

_WORDS = {"true": "1", "false": "0"}
_THOUSANDS = re.compile(r"^[+-]?[1-9]\d{0,2}([, ']\d{3})+(?!\d)")
_TO_ENGLISH = {
    mark: str.maketrans(f"{mark}{other}\u2212\u2019\u202f_", ".,-' ?")
    for mark, other in (".,", ",.")
}


def is_number(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in ".,")


def parse_number(cell: str, mark: str = ".") -> float | None:
    english = _WORDS.get(cell.lower(), cell).translate(_TO_ENGLISH[mark])
    try:
        return float(_THOUSANDS.sub(lambda digits: re.sub("[, ']", "", digits[0]), english))
    except ValueError:
        return None


def decimal_mark(cells: Iterable[tuple[int, str]], path: Path) -> str:
    """The file's decimal mark, from the first of these (line, cell) that can have only one."""
    doubtful = None
    for line, cell in cells:
        marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
        if len(marks) == 1:
            return marks[0]
        if marks and "," in cell:
            doubtful = doubtful or (line, cell)
    if doubtful:
        raise InputError(
            f"{path}, line {doubtful[0]}: the comma in {doubtful[1]!r} may mark decimals or "
            "thousands. Save the numbers with a decimal point and no thousands separator."
        )
    return "."
