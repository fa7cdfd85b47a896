"""Which text goes with which picture: classes for zero-shot top-1, or captions for recall."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.shaping.towers import takes_several, with_texts
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.labels.find import FILE_COLUMNS, comparable, find_labels
from quantize_cli.tasks.labels.truth import reviewed
from quantize_cli.tasks.task import Task

_IN_A_CALL = 64  # Texts.
_COLUMNS = ("label", "class", "caption", "text")
_USELESS = 0.05


def caption_scoring(pool: Pool, context: Context, task: Task[Any]) -> Scoring | None:
    if not pool.captions or pool.samples[0].parts:
        if path := context.options.labels:
            raise InputError(
                f"--labels {path}: needs files of pictures and of texts, and a batch that is free."
            )
        return None
    texts = list(dict.fromkeys(caption.texts[0] for caption in pool.captions))
    are_captions = pool.holds(context.options.labels) and pool.captions[0].cell(FILE_COLUMNS)
    truth = _by_captions(pool) if are_captions else _by_labels(pool, context)
    if truth is None:
        return None
    size = _IN_A_CALL if takes_several(context) else 1
    distinct = list({caption.texts[0]: caption for caption in pool.captions}.values())
    corpus = [
        with_texts(pool.samples[0], distinct[x : x + size]) for x in range(0, len(texts), size)
    ]

    def metric(picks: Sequence[Pick]) -> Metric:
        own = [truth[pick.index] for pick in picks if pick.index < len(pool.samples)]
        right = np.array([[text in wanted for text in texts] for wanted in own])
        # A caption competes only where its picture does. A class competes always.
        asked = right.any(axis=0) if are_captions else slice(None)

        def score(answers: Sequence[Feed]) -> float:
            pictures, vectors = [], dict[str, Array]()
            for answer, pick in zip(answers, picks, strict=True):
                (item,) = task.read(answer, pick.sample.read())
                if pick.index < len(pool.samples):
                    pictures.append(item.pictures.vectors[0])
                else:
                    vectors.update(zip(pick.sample.texts, item.texts.vectors, strict=True))
            scores = np.array(pictures) @ np.array([vectors[text] for text in texts])[asked].T
            hits = (
                np.take_along_axis(right[:, asked], scores.argmax(axis, keepdims=True), axis).mean()
                for axis in ((1, 0) if are_captions else (1,))
            )
            return float(np.mean(list(hits)))

        useless = min(_USELESS + 1.2 / len(texts), 0.7)  # A little above chance.
        name = "mean recall@1" if are_captions else "zero-shot top-1"
        return reviewed(Metric(name, score), "the labels and the preprocessing", useless)

    return Scoring(metric, corpus=corpus)


def _by_captions(pool: Pool) -> list[set[str]]:
    captions: dict[str, set[str]] = {}
    for caption in pool.captions:
        named = comparable(caption.cell(FILE_COLUMNS) or "")
        captions.setdefault(named.stem, set()).add(caption.texts[0])

    def own(picture: Sample) -> set[str]:
        if (found := captions.get(comparable(picture.where).stem)) is None:
            raise InputError(f"{picture.where}: has no caption. Add one, or remove the picture.")
        return found

    return list(map(own, pool.samples))


def _by_labels(pool: Pool, context: Context) -> list[set[str]] | None:
    if context.options.labels is None and not context.options.needs_score:
        return None
    if (labels := find_labels(pool, context, _COLUMNS)) is None:
        return None
    lines = [caption.texts[0] for caption in pool.captions]
    named = {x for (x,) in labels.by_sample}
    meant = {x: _text_of(x, lines, labels.origin) for x in named}
    return [{meant[label]} for (label,) in labels.by_sample]


def _text_of(label: str, texts: Sequence[str], origin: str) -> str:
    """A label is a text, its number from 0, or words that the shortest text holds."""
    if label in texts or (label.isdecimal() and int(label) < len(texts)):
        return label if label in texts else texts[int(label)]
    words = re.compile(rf"\b{re.escape(label.replace('_', ' '))}\b", re.IGNORECASE)
    if holding := [text for text in texts if words.search(text)]:
        return min(holding, key=len)
    raise InputError(
        f"{origin}: the label {label!r} is none of the {len(texts)} texts. Use a text's number "
        "from 0, or words that it holds."
    )
