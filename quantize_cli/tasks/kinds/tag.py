"""A label for each token, from which whole entities are read."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from quantize_cli.data.formats.conll import TAG
from quantize_cli.data.formats.records import NEXT_ITEM, TAG_COLUMNS
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions, tokens
from quantize_cli.tasks.labels.find import members_of
from quantize_cli.tasks.labels.truth import best_reading, items, members, own_labels
from quantize_cli.tasks.task import Tally, Task, TaskSetup

Entity = tuple[int, int, str]
"""Its first place, the one after its last, and its type."""
_CONLL_2003 = ("O", *(f"{x}-{kind}" for kind in ("PER", "ORG", "LOC", "MISC") for x in "BI"))
"""That set's own numbering, which few of the models that were trained on it keep."""
_USELESS = 0.3


class Tagged(NamedTuple):
    """Without the special tokens round the text."""

    tags: Sequence[str]
    probabilities: Array
    words: Sequence[str]


class Tag(Task[Tagged]):
    measure = "F1 of whole entities against the float model's"
    unit = "entities"
    floor = 98.0
    has_margins = True

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        ids, self._names = decisions.token_ids(feed), decisions.class_names(setup)

        def fits(y: Array) -> bool:
            return (
                y.dtype.kind == "f" and y.ndim == 3 and ids is not None and ids.shape == y.shape[:2]
            )

        self.outputs = (self.first_output(answer, fits, "scores as batch x tokens x tags"),)
        self._already = decisions.are_probabilities(answer[self.outputs[0]])
        if not _are_chunks(self._names):
            self._names = {0: "O"}
            self.detail = "with class 0 as no entity, and each run of another class as one"

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        named = setup.architecture("ForTokenClassification")
        is_chunked = named and _are_chunks(decisions.class_names(setup))
        return f"{named}, with labels for entities" if is_chunked else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Tagged]:
        scores = decisions.probabilities(answer[self.outputs[0]], self._already)
        found = []
        for ids, row in zip(tokens.id_rows(feed), decisions.real_rows(scores, feed), strict=True):
            text = tokens.unframed(words := tokens.pieces(ids, self.setup))
            tags = [self._names.get(kind, f"I-{kind}") for kind in row[text].argmax(axis=1)]
            found.append(Tagged(tags, row[text], words[text]))
        return found

    def tally(self, exact: Tagged, found: Tagged) -> Tally:
        ours, theirs = entities(exact.tags), entities(found.tags)
        loss = decisions.hellinger(exact.probabilities, found.probabilities)
        return Tally((len(ours) + len(theirs)) / 2, len(ours & theirs), loss, len(exact.tags))

    def panel(self, item: Tagged, other: Tagged, feed: Feed) -> Panel:
        spans, done, shared = [], 0, entities(other.tags)
        for start, end, kind in sorted(entities(item.tags)):
            named = f" [{''.join(item.words[start:end]).strip()}: {kind}]"
            spans += [
                ("".join(item.words[done:start]), False),
                (named, (start, end, kind) not in shared),
            ]
            done = end
        return Panel("", spans=(*spans, ("".join(item.words[done:]), False)))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """F1 as seqeval counts it. A word has the tag of its first token."""
        path = context.tokenizer_file()
        if not own_labels(pool, context, TAG_COLUMNS, "CoNLL, or JSON Lines of tokens and tags"):
            return None
        assert path is not None
        tokenizer, given = Tokenizer(path), {x.where: _tags_of(x) for x in members_of(pool)}
        readings: dict[str, Mapping[int, str]] = {"as the model numbers them": self._names}
        readings["as CoNLL-2003 numbers them"] = dict(enumerate(_CONLL_2003))

        def metric(picks: Sequence[Pick]) -> Metric:
            rows = members(picks)
            firsts = [_first_tokens(row.texts[0].split(), tokenizer) for row in rows]

            def score(names: Mapping[int, str], answers: Sequence[Feed]) -> float:
                right = either = 0
                for row, starts, item in zip(
                    rows, firsts, items(self, answers, picks), strict=True
                ):
                    found = entities([item.tags[x] if x < len(item.tags) else "O" for x in starts])
                    tags = (
                        names.get(int(x), f"I-{x}") if x.isdecimal() else x
                        for x in given[row.where]
                    )
                    truth = entities(list(tags))
                    right, either = right + len(found & truth), either + len(found) + len(truth)
                return 2 * right / (either or 1)

            scores = {how: Metric("entity F1", partial(score, x)) for how, x in readings.items()}
            return best_reading(scores, "that the tags are the model's", _USELESS)

        return Scoring(metric)


def entities(tags: Sequence[str]) -> set[Entity]:
    """In IOB1, IOB2, BIOES or BILOU. As for seqeval, an entity may begin with an inner tag."""
    found: list[Entity] = []
    is_open = False
    for place, tag in enumerate(map(str.upper, tags)):
        parsed = TAG.fullmatch(tag)
        role, kind = (tag[0], parsed[1] or "") if parsed else ("I", tag)
        if is_open and role in "IEL" and found[-1][2] == kind:
            found[-1] = found[-1][0], place + 1, kind
        elif role != "O":
            found.append((place, place + 1, kind))
        is_open = role in "BI"
    return set(found)


def _are_chunks(names: Mapping[int, str]) -> bool:
    """Other classes than "O" need no prefix: a run of one is then an entity."""
    return "O" in map(str.upper, names.values()) and len(names) > 1


def _tags_of(sample: Sample) -> list[str]:
    tags, words = (sample.cell(TAG_COLUMNS) or "").replace(NEXT_ITEM, " ").split(), sample.texts[0]
    if len(tags) != len(words.split()):
        counts = f"{len(tags)} tags for {len(words.split())} words"
        raise InputError(f"{sample.where}: has {counts}. Give one for each.")
    return tags


def _first_tokens(words: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    counts = (len(tokenizer.bare_ids(" " * bool(n) + word)) for n, word in enumerate(words[:-1]))
    return list(map(int, np.cumsum([0, *counts])))


TASK = Tag
