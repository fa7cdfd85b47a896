"""Text from a picture or from speech, by connectionist temporal classification."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions, drawing
from quantize_cli.tasks.labels.transcripts import error_rate_scoring
from quantize_cli.tasks.signal.views import FEATURES
from quantize_cli.tasks.task import Tally, Task, TaskSetup

_BLANK = re.compile(r"[<\[](blk|blank|pad|eps)[>\]]", re.IGNORECASE)
_SPECIAL = re.compile(r"</?\w+>|\[[A-Z]+\]")


class Transcript(NamedTuple):
    text: Sequence[str]
    """Characters. Without an alphabet, each class's number stands for one."""
    probabilities: Array


class Ctc(Task[Transcript]):
    measure = "unchanged characters"
    unit = "characters"
    floor = 99.25
    enough = 200
    small_items = False

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        name = self.first_output(answer, _holds_frames, "scores as batch x frames x characters")
        scores, batch = answer[name], next((len(x) for x in feed.values() if x.ndim), 1)
        batch = 1 if setup.streams else batch
        self.outputs = (name,)
        self._frames_first = scores.shape[1] == batch and len(scores) not in (1, batch)
        self._already = decisions.are_probabilities(scores)
        mass = decisions.probabilities(scores, self._already).sum(axis=(0, 1))
        self.blank, self.alphabet = _alphabet(setup, mass)
        self.detail = f"with class {self.blank} as the blank"

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        listed = "its metadata lists an alphabet" if "character" in setup.metadata else None
        return setup.architecture("ForCTC") or listed

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        scores = answer[self.outputs[0]]
        is_blank = scores.argmax(axis=-1) == self.blank
        plain = decisions.token_ids(feed) is None and not FEATURES.search(self.outputs[0])
        likely = plain and is_blank.size > 8 and 0.3 < is_blank.mean() < 1
        return "--task ctc" if likely else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Transcript]:
        scores = decisions.probabilities(answer[self.outputs[0]], self._already)
        rows = scores.swapaxes(0, 1) if self._frames_first else scores
        return [Transcript(self._text(row.argmax(axis=1)), row) for row in rows]

    def _text(self, path: Array) -> Sequence[str]:
        classes = path[(np.diff(path, prepend=-1) != 0) & (path != self.blank)]
        if not self.alphabet:
            return [f"{index} " for index in classes]
        return " ".join("".join(self.alphabet[index] for index in classes).split())

    def tally(self, exact: Transcript, found: Transcript) -> Tally:
        count, loss = len(exact.text), decisions.hellinger(exact.probabilities, found.probabilities)
        return Tally(
            count, count - Levenshtein.distance(exact.text, found.text), loss, max(count, 1)
        )

    def panel(self, item: Transcript, other: Transcript, feed: Feed) -> Panel:
        picture = drawing.jpeg(drawing.shown(feed, self.setup.bgr))
        return replace(decisions.differing("", item.text, other.text), picture=picture)

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """The character error rate against transcripts."""
        if (path := context.options.labels) is None:
            return None
        if not self.alphabet:
            raise InputError(
                f"--labels {path}: text needs the model's alphabet. Give --alphabet FILE."
            )
        letters = "".join(self.alphabet)
        # A model that writes only one case is not wrong where the transcript has the other.
        fold = str.upper if letters.isupper() else str.lower if letters.islower() else str

        def plain(text: Sequence[str]) -> str:
            return " ".join(unicodedata.normalize("NFC", fold("".join(text))).split())

        return error_rate_scoring(pool, context, self, "character", plain)


def _holds_frames(values: Array) -> bool:
    return values.dtype.kind == "f" and values.ndim == 3 and values.shape[2] > 1 and values.size > 0


def _alphabet(setup: TaskSetup, mass: Array) -> tuple[int, list[str]]:
    """The blank's class, and each class's text. `mass` is each class's summed probability."""
    classes, listed = len(mass), list(setup.alphabet())
    named = [index for index, symbol in enumerate(listed) if _BLANK.fullmatch(symbol)]
    declared = setup.config.get("pad_token_id")
    named += [declared] if isinstance(declared, int) and 0 <= declared < classes else []
    # Otherwise it comes first or last, and is by far the most common class.
    blank = named[0] if named else 0 if mass[0] >= mass[-1] else classes - 1
    if not listed:
        return blank, []
    if not named and len(listed) < classes:
        listed += [" "] * (len(listed) == classes - 2)  # PaddleOCR's lists leave out the space too.
        listed.insert(blank, "")
    if len(listed) != classes and not (named and len(listed) < classes):
        raise InputError(
            f"the alphabet has {len(setup.alphabet())} entries, but the model has {classes} "
            "classes. Give --alphabet the model's own list, with or without the blank."
        )
    bar = "|" if " " not in listed and named else " "
    texts = ["" if _SPECIAL.fullmatch(x) else x.replace(bar, " ") for x in listed]
    return blank, texts + [""] * (classes - len(texts))


TASK = Ctc
