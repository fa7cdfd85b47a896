"""Text that a generation loop or a user's driver writes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from quantize_cli.data.formats.wording import words_of
from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.drivers.user_function import USERS_LOOP
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions
from quantize_cli.tasks.labels.transcripts import error_rate_scoring
from quantize_cli.tasks.task import Tally, Task, TaskSetup, wrong_outputs


class Writing(NamedTuple):
    text: str
    probabilities: Array | None
    """A loop's, as [tokens, vocabulary], at each token that the float model wrote."""
    others: Sequence[Array]
    """For a user's driver: what one call to each file gives."""


class Generate(Task[Writing]):
    measure = "unchanged words"
    unit = "words"
    floor = 95.0
    enough = 200
    small_items = False
    reads_text = True
    fixed_shapes = False

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        if not (setup.writes_text and "text" in answer):
            remedy = "Pass the exported folder, or a --driver that returns text."
            raise wrong_outputs("--task generate", "text", answer, remedy)
        self.outputs = ("text", *(name for name in answer if name != "text"))
        if setup.loop is not USERS_LOOP:
            # A KL divergence of about 0.01. Free text still parts at near ties, at any size.
            self.ample_db = 26.0

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        if setup.loop is USERS_LOOP:
            return "the driver returns text" if setup.writes_text else None
        return f"it is {setup.loop.what}" if setup.loop and setup.loop.task == "generate" else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Writing]:
        text = str(answer["text"].item())
        if self.setup.loop is USERS_LOOP:
            return [Writing(text, None, [y for y in answer.values() if y.dtype.kind == "f"])]
        return [Writing(text, decisions.probabilities(answer["logits"][0], False), ())]

    def tally(self, exact: Writing, found: Writing) -> Tally:
        words = words_of(exact.text)
        kept = len(words) - Levenshtein.distance(words, words_of(found.text))
        ours, theirs = exact.probabilities, found.probabilities
        if ours is None or theirs is None:
            return Tally(len(words), kept, sum(map(_error, exact.others, found.others)), 1)
        tokens = decisions.same_decisions(ours, theirs)
        surprise = (
            -np.log(x[np.arange(len(x)), ours.argmax(axis=1)] + decisions.LEAST).sum()
            for x in (ours, theirs)
        )
        extra = [tokens.units, tokens.agreed, decisions.divergence(ours, theirs), *surprise]
        return Tally(len(words), kept, tokens.loss, tokens.weight, np.array(extra))

    def figures(self, total: Tally) -> dict[str, float]:
        if not (total.extra.size and total.extra[0]):
            return {}
        _, same, divergence, before, after = total.extra / total.extra[0]
        return {
            "same next token (%)": 100 * float(same),
            "KL divergence": max(float(divergence), 0),
            "perplexity ratio": float(np.exp(after - before)),
        }

    def panel(self, item: Writing, other: Writing, feed: Feed) -> Panel:
        return decisions.differing("", *(re.findall(r"\S+\s*", x.text) for x in (item, other)))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """The word error rate against the right texts."""
        if context.options.labels is None:
            return None
        return error_rate_scoring(pool, context, self, "word", words_of)


def _error(exact: Array, found: Array) -> float:
    """Relative, and at most 1, so that one ruined output cannot swamp the others."""
    if exact.shape != found.shape:
        return 1.0
    noise, power = (np.square(x, dtype=np.float64).sum() for x in (found - exact, exact))
    return float(np.fmin(noise / (power + decisions.LEAST), 1))


TASK = Generate
