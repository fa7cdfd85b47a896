"""Which columns or JSON fields of a file are the texts that the model reads."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantize_cli.data.formats.numbers import is_number
from quantize_cli.data.formats.tables import INDEX_COLUMNS, LABEL_COLUMNS
from quantize_cli.data.formats.wording import words_of
from quantize_cli.data.sample import Context, column_key
from quantize_cli.errors import InputError

QUERIES = ("query", "querytext", "question")
DOCUMENTS = ("document", "documents", "doc", "docs", "passage", "passages", "documenttext")
_PAIRS = (
    # Tried in order.
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    ("premise", "hypothesis"),
    *itertools.product(QUERIES, ("sentence", "context", *DOCUMENTS, "paragraph", "text")),
)
_SINGLES = ("text", "sentence", "caption", "content", "prompt", "review", "question", "query")
USUAL_NAMES = (*itertools.chain(*_PAIRS), *_SINGLES)

_ABOUT_A_TEXT = re.compile(
    r"file|image|path|label|tags$|^ner$|class|categor|date|time|source|author|name|lang|(id|url)s?$"
)
_ROWS_LOOKED_AT = 200


def text_columns(
    names: Sequence[str], rows: Sequence[Mapping[str, str]], path: Path, context: Context
) -> list[str]:
    """One, or a pair. Where a second text would be left out, the user has to say so."""
    by_key = {column_key(name): name for name in names}
    listed = ", ".join(names[:12]) or "none with text"
    context.used.add("text_column")
    if asked := context.options.text_column:
        parts = [asked] if asked in names else asked.split(",")
        found = [part if part in names else by_key.get(column_key(part)) for part in parts]
        if None in found or len(found) > 2:
            raise InputError(
                f"{path}: has no column {asked!r}. Give --text-column one or two of: {listed}."
            )
        return [name for name in found if name is not None]
    pair = next((keys for keys in _PAIRS if by_key.keys() >= set(keys)), ())
    chosen = [by_key[key] for key in pair] or _candidates(names, rows[:_ROWS_LOOKED_AT], context)
    if not pair and len(chosen) != 1:
        raise InputError(
            f"{path}: it is not clear which column holds the text, or whether the model reads a "
            f"pair. Give --text-column NAME, or FIRST,SECOND for pairs, from: {listed}."
        )
    if len(names) > 1:
        joint = " and, as samples of its own, " if context.splits_pairs else " paired with "
        context.notes.append(f"{path}: text is from column {joint.join(chosen)}.")
    return chosen


def _candidates(
    names: Sequence[str], rows: Sequence[Mapping[str, str]], context: Context
) -> list[str]:
    cells = {name: [row[name] for row in rows if row.get(name)] for name in names}
    worded = [
        name
        for name in names
        if column_key(name) not in (*LABEL_COLUMNS, *INDEX_COLUMNS)
        and not all(map(is_number, cells[name]))
    ]
    usual = next((name for key in _SINGLES for name in names if column_key(name) == key), None)
    if usual is None:
        return worded
    others = [x for x in worded if x != usual and not _ABOUT_A_TEXT.search(column_key(x))]
    if context.splits_pairs:  # An embedding model reads one text, with or without its title.
        others = [name for name in others if column_key(name) != "title"]
    # A query can be a single word, but any other text has several.
    is_pair = column_key(usual) in QUERIES
    return [usual, *(name for name in others if is_pair or _are_phrases(cells[name]))]


def _are_phrases(cells: Sequence[str]) -> bool:
    spaced = (cell for cell in cells if " " in cell or not cell.isascii())
    return 2 * sum(len(words_of(cell)) > 1 for cell in spaced) >= len(cells)
