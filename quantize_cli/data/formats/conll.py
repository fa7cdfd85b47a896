"""Tagged sentences as CoNLL has them: a word and its tag on each line, and then an empty line."""

import itertools
import re

CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
TAG = re.compile(r"O|[BIESLU](?:[-_](\S+))?")
_LOOKED_AT = 200


def read_conll(text: str) -> list[tuple[int, list[str], list[str]]] | None:
    """Each sentence's first line, words and tags. None for any other text."""
    lines = [(n, re.split(r"\s+", line.strip())) for n, line in enumerate(text.split("\n"), 1)]
    lines = [(n, x) for n, x in lines if not (x[0] == "-DOCSTART-" or _is_comment(x))]
    first = [cells for _, cells in lines if cells[0]][:_LOOKED_AT]
    tags = [cells[-1].upper() for cells in first if len(cells) > 1]
    if sum(bool(TAG.fullmatch(tag)) for tag in tags) < 0.9 * len(first) or "O" not in tags:
        return None
    sentences = (list(x) for has, x in itertools.groupby(lines, lambda x: bool(x[1][0])) if has)
    return [(x[0][0], [c[0] for _, c in x], [c[-1] for _, c in x]) for x in sentences]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not TAG.fullmatch(cells[-1].upper())
