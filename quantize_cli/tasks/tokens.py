"""The texts behind a feed's token ids."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.decisions import real_rows, token_ids
from quantize_cli.tasks.task import TaskSetup

_SPECIAL = re.compile(r" ?(?!.unk|.UNK)(<\|?/?\w+\|?>|\[[A-Z]+\])")


def id_rows(feed: Feed) -> list[Array]:
    """Each text of the batch, without its padding. Empty if the model takes no tokens."""
    ids = token_ids(feed)
    return [] if ids is None else real_rows(ids, feed)


def pieces(ids: Array, setup: TaskSetup) -> list[str]:
    """One that begins a word has a space in front. With no vocabulary, its number stands for it."""
    known = setup.alphabet()
    return [known[index] if 0 <= index < len(known) else f" {index}" for index in ids]


def spelled(ids: Array, setup: TaskSetup) -> str:
    return "".join(itertools.filterfalse(_SPECIAL.fullmatch, pieces(ids, setup))).strip()


def unframed(words: Sequence[str]) -> slice:
    """Without the special tokens that open and close a text."""
    opens, closes = (any(map(_SPECIAL.fullmatch, end)) for end in (words[:1], words[1:][-1:]))
    return slice(int(opens), len(words) - closes)


def second_texts(feed: Feed) -> list[slice | None]:
    """For each of `id_rows` that holds a pair, where its second text lies."""
    rows = id_rows(feed)
    types = [real_rows(x, feed) for name, x in feed.items() if re.search("type|segment", name)]
    found: list[slice | None] = []
    for row, ids in enumerate(rows):
        # Without types: the token that closes the pair closes the first text too, once or twice.
        starts = np.flatnonzero((ids[:-1] == ids[-1]) & (ids[1:] != ids[-1])) + 1
        starts = np.flatnonzero(types[0][row]) if types and types[0][row].any() else starts
        found.append(slice(int(starts[0]), len(ids) - 1) if len(starts) else None)
    return found
