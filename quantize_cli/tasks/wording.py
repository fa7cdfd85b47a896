"""Comparing two texts."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Chinese characters.
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")


def words_of(text: str) -> list[str]:
    """Without case and punctuation. In a script with no spaces, each character is a word."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return _WORD.findall("".join(" " if unicodedata.category(x)[0] == "P" else x for x in plain))


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Levenshtein's: the fewest insertions, deletions and substitutions."""
    others, steps = np.array(list(second), str), np.arange(len(second) + 1)
    row = steps
    for piece in first:
        kept = np.minimum(row[:-1] + (others != piece), row[1:] + 1)
        row = np.minimum.accumulate(np.append(row[0] + 1, kept) - steps) + steps
    return int(row[-1])
