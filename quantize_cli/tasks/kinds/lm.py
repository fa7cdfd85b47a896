"""A language model's next token, at every place in a text."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from quantize_cli.data.formats.wording import words_of
from quantize_cli.data.sample import Context, Metric
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.drivers.user_function import USERS_LOOP
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions
from quantize_cli.tasks.signal.views import FEATURES
from quantize_cli.tasks.task import Tally, Task, TaskSetup, wrong_outputs

_LIKELY_VOCABULARY = 2000  # Fewer are more often the width of a hidden state.


class Prediction(NamedTuple):
    ids: Array
    probabilities: Array
    """[tokens, vocabulary]. A model may give them for the last tokens only.
    A loop's go on past `ids`, through the tokens that the float model wrote."""
    text: str | None = None
    """What a loop wrote by itself."""


class LanguageModel(Task[Prediction]):
    measure = "same next token"
    unit = "tokens"
    floor = 94.5
    enough = 200
    small_items = False
    needs_labels = False

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        ids = decisions.token_ids(feed)
        expected = "token ids as an input, and logits as batch x tokens x vocabulary"
        if setup.loop and setup.loop.task == "generate":
            remedy = "Use --task generate, which reports the next token and the KL divergence too."
            raise wrong_outputs("--task lm", "a causal language model", answer, remedy)
        if ids is None:
            raise wrong_outputs("--task lm", expected, answer)

        generates = setup.loop is not None and setup.loop is not USERS_LOOP

        def fits(y: Array) -> bool:
            shaped = y.ndim == 3 and len(y) == len(ids)
            shaped = shaped and (generates or y.shape[1] in (1, ids.shape[1]))
            return y.dtype.kind == "f" and shaped and y.shape[2] > ids.max()

        self.outputs = (self.first_output(answer, fits, expected),)
        self._already = decisions.are_probabilities(answer[self.outputs[0]])
        only_answers = generates and not (setup.loop and setup.loop.continues_text)
        predicted = 0 if only_answers else answer[self.outputs[0]].shape[1]
        self.predicts_every_token = predicted >= max(ids.shape[1], 2)

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        if setup.loop is not None:
            return f"it is {setup.loop.what}" if setup.loop.task == "lm" else None
        return setup.architecture("ForCausalLM", "LMHeadModel")

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        (name,) = self.outputs
        likely = answer[name].shape[2] >= _LIKELY_VOCABULARY and not FEATURES.search(name)
        return "--task lm" if likely else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Prediction]:
        ids = decisions.token_ids(feed)
        assert ids is not None
        rows = (decisions.real_rows(x, feed) for x in (ids, answer[self.outputs[0]]))
        text = str(answer["text"].item()) if self.setup.writes_text else None
        return [
            Prediction(tokens, decisions.probabilities(logits, self._already), text)
            for tokens, logits in zip(*rows, strict=True)
        ]

    def tally(self, exact: Prediction, found: Prediction) -> Tally:
        ours, theirs = exact.probabilities, found.probabilities
        words, others = (words_of(x.text or "") for x in (exact, found))
        extra = [
            decisions.divergence(ours, theirs),
            len(words),
            Levenshtein.distance(words, others),
        ]
        return decisions.same_decisions(ours, theirs)._replace(extra=np.array(extra))

    def figures(self, total: Tally) -> dict[str, float]:
        divergence, words, changed = map(float, total.extra)
        written = {"unchanged words (%)": max(100 - 100 * changed / words, 0)} if words else {}
        return {"KL divergence": max(divergence / total.units, 0), **written}

    def panel(self, item: Prediction, other: Prediction, feed: Feed) -> Panel:
        words = self.setup.alphabet()
        own, others = (x.probabilities.argmax(axis=1) for x in (item, other))
        shown = (words[i] if i < len(words) else f" {i}" for i in own)
        spans = zip(shown, map(bool, own != others), strict=True)
        return Panel("The likeliest next token at each place", spans=tuple(spans))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """Perplexity, for which each text is its own label."""
        if context.options.labels is not None:
            raise InputError(
                f"--labels {context.options.labels}: --task lm takes none, since its score is the "
                "perplexity of the evaluation text. Leave it out."
            )

        def metric(picks: Sequence[Pick]) -> Metric:
            def score(answers: Sequence[Feed]) -> float:
                pairs = zip(answers, picks, strict=True)
                return perplexity(x for y, pick in pairs for x in self.read(y, pick.sample.read()))

            return Metric("perplexity", score, higher_is_better=False)

        return Scoring(metric, labelled=False) if self.predicts_every_token else None


def perplexity(items: Iterable[Prediction]) -> float:
    """NaN if no item has a token to predict."""
    total, count = 0.0, 0
    for ids, probabilities, _ in items:
        if len(probabilities) >= len(ids):
            chosen = probabilities[np.arange(len(ids) - 1), ids[1:]]
            total -= float(np.log(chosen + decisions.LEAST).sum(dtype=np.float64))
            count += len(chosen)
    return math.exp(total / count) if count else math.nan


TASK = LanguageModel
