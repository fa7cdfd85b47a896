"""The stretch of a context that answers a question."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantize_cli.data.formats.records import NEXT_ITEM
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions, tokens
from quantize_cli.tasks.labels.find import members_of
from quantize_cli.tasks.labels.truth import items, members, own_labels, reviewed
from quantize_cli.tasks.task import Tally, Task, TaskSetup, wrong_outputs

_LONGEST = 30  # Tokens, as in BERT's own evaluation.
_ANSWERS = ("answers", "answerstext", "answer", "answertext")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_AROUND = 20  # Tokens that a panel shows on each side of an answer.
_USELESS = 0.2


class Answer(NamedTuple):
    ids: Array
    """Of the whole pair."""
    span: slice
    is_declined: bool
    """Whether the opening token scores higher, by which a model says that there is no answer."""
    probabilities: Array
    """[2, tokens]: of each as the start, and as the end."""


class Span(Task[Answer]):
    measure = "same answer"
    unit = "questions"
    floor = 95.0
    has_margins = True

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        shape = getattr(decisions.token_ids(feed), "shape", None)
        names = [name for name, y in answer.items() if y.dtype.kind == "f" and y.shape == shape]
        if len(names) != 2:
            expected = "the scores of starts and of ends, as two outputs of batch x tokens"
            raise wrong_outputs("--task span", expected, answer)
        self.outputs = tuple(sorted(names, key=lambda name: "end" in name.lower()))

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        return setup.architecture("ForQuestionAnswering")

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        return "--task span" if "start" in self.outputs[0].lower() else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Answer]:
        scores = np.stack([answer[name] for name in self.outputs], axis=-1).astype(np.float32)
        rows = tokens.id_rows(feed), tokens.second_texts(feed), decisions.real_rows(scores, feed)
        return [_best(ids, x or slice(0, len(ids)), y.T) for ids, x, y in zip(*rows, strict=True)]

    def tally(self, exact: Answer, found: Answer) -> Tally:
        texts = (
            tokens.spelled(x.ids[x.span], self.setup) * (not x.is_declined) for x in (exact, found)
        )
        ours, theirs = map(_words, texts)
        loss = decisions.hellinger(exact.probabilities, found.probabilities)
        is_same = ours == theirs and not np.isnan(found.probabilities).any()
        counts = bool(np.ptp(exact.probabilities) > 0)
        return Tally(counts, counts and is_same, loss, 1)

    def panel(self, item: Answer, other: Answer, feed: Feed) -> Panel:
        words, (start, end) = tokens.pieces(item.ids, self.setup), (item.span.start, item.span.stop)
        context = tokens.second_texts(feed)[0] or slice(0, len(words))
        before, after = (
            words[max(start - _AROUND, context.start) : start],
            words[end : context.stop],
        )
        spans = (
            ("".join(before), False),
            (f" [{''.join(words[start:end]).strip()}]", item.span != other.span),
            ("".join(after[:_AROUND]), False),
        )
        question = tokens.spelled(item.ids[: context.start], self.setup)
        return Panel(
            question + " It gives no answer; its next best:" * item.is_declined, spans=spans
        )

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """SQuAD's F1, with its exact match beside it."""
        if not own_labels(pool, context, _ANSWERS, "in SQuAD's format"):
            return None
        path = context.tokenizer_file()
        assert path is not None
        tokenizer, may_decline = (
            Tokenizer(path),
            not all(x.cell(_ANSWERS) for x in members_of(pool)),
        )

        def marks(row: Sample, item: Answer) -> Any:
            said = (
                ""
                if item.is_declined and may_decline
                else tokenizer.text(item.ids[item.span].tolist())
            )
            found = _words(_as_written(said, row.texts[-1]))
            truths = [_words(text) for text in (row.cell(_ANSWERS) or "").split(NEXT_ITEM)]
            return np.array([(_f1(found, truth), found == truth) for truth in truths]).max(axis=0)

        def metric(picks: Sequence[Pick]) -> Metric:
            def mean(column: int, answers: Sequence[Feed]) -> float:
                each = map(marks, members(picks), items(self, answers, picks))
                return float(np.mean([both[column] for both in each]))

            f1 = Metric("F1", partial(mean, 0), beside=Metric("exact match", partial(mean, 1)))
            return reviewed(f1, "that each question comes before its context", _USELESS)

        return Scoring(metric)


def _best(ids: Array, context: slice, scores: Array) -> Answer:
    starts, ends = np.nan_to_num(scores[:, context], nan=-np.inf)
    following = np.pad(ends, (0, _LONGEST - 1), constant_values=-np.inf)
    sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(following, _LONGEST)
    first, length = divmod(int(sums.argmax()), _LONGEST)
    span = slice(context.start + first, context.start + first + length + 1)
    chances = decisions.probabilities(np.hstack([scores[:, :1], scores[:, context]]), False)
    return Answer(ids, span, bool(scores[:, 0].sum() > sums.max()), chances)


def _words(text: str) -> list[str]:
    """As SQuAD compares answers: without case, punctuation or articles."""
    return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _as_written(decoded: str, context: str) -> str:
    """Decoding puts spaces round punctuation, which would part the words of an answer."""
    found = re.search(r"\s*".join(map(re.escape, "".join(decoded.split()))), context, re.IGNORECASE)
    return found[0] if found else decoded


def _f1(found: Sequence[str], truth: Sequence[str]) -> float:
    shared = (Counter(found) & Counter(truth)).total()
    return 2 * shared / (len(found) + len(truth)) if found or truth else 1


TASK = Span
