"""One score for a query and a document, by which a reranker orders that query's documents."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions, tokens
from quantize_cli.tasks.labels.retrieval import reranking
from quantize_cli.tasks.task import Tally, Task, TaskSetup

_LONGEST_LIST = 1024  # A longer one is judged in parts, since its pairs grow as its square.
_SHOWN = 400  # Characters.


class Scored(NamedTuple):
    query: bytes
    score: float
    rivals: Array = np.zeros(0)
    """The scores of its query's documents, its own among them."""


class Rank(Task[Scored]):
    measure = "same order of each query's documents (Kendall's tau)"
    unit = "pairs of documents"
    floor = 97.0
    enough = 100
    relates = has_margins = in_lists = True

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        expected = "one score for each pair of texts, as batch x 1, or two as batch x 2"
        self.outputs = (self.first_output(answer, _holds_a_score, expected),)
        if not any(tokens.second_texts(feed)):
            raise InputError(
                "--task rank needs a query and a document in each sample. Give a table with both."
            )

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        count = len(decisions.class_names(setup)) or setup.config.get("num_labels")
        named = setup.architecture("ForSequenceClassification")
        return f"{named}, with one label" if named and count == 1 else None

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        return "--task rank" if answer[self.outputs[0]].shape[1:] != (2,) else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Scored]:
        values = (
            answer[self.outputs[0]].astype(float).reshape(len(rows := tokens.id_rows(feed)), -1)
        )
        scores = values[:, 0] if values.shape[1] == 1 else values[:, 1] - values[:, 0]
        places = zip(rows, tokens.second_texts(feed), scores, strict=True)
        return [Scored(ids[: second and second.start].tobytes(), x) for ids, second, x in places]

    def among(self, items: Sequence[Scored]) -> Sequence[Scored]:
        """Where few pairs share a query, as in scoring similarity, they all make one list."""
        lists, related = defaultdict(list), list(items)
        for place, item in enumerate(items):
            lists[item.query].append(place)
        are_alone = 2 * sum(len(x) == 1 for x in lists.values()) > len(items)
        for places in [list(range(len(items)))] if are_alone else lists.values():
            for part in np.array_split(places, -(-len(places) // _LONGEST_LIST)):
                rivals = np.array([items[place].score for place in part])
                for place in part:
                    related[place] = items[place]._replace(rivals=rivals)
        return related

    def tally(self, exact: Scored, found: Scored) -> Tally:
        """Each of a pair counts half of it. One that is turned around counts against."""
        before, after = (np.nan_to_num(np.sign(x.score - x.rivals)) for x in (exact, found))
        loss = float(np.nan_to_num((found.score - exact.score) ** 2, nan=1e6))
        return Tally(np.count_nonzero(before) / 2, float(before @ after) / 2, loss, 1)

    def panel(self, item: Scored, other: Scored, feed: Feed) -> Panel:
        (ids,), (second,) = tokens.id_rows(feed), tokens.second_texts(feed)
        place, elsewhere = (1 + np.count_nonzero(x.rivals > x.score) for x in (item, other))
        query, document = np.split(ids, [second.start if second else 0])
        spans = (
            (f"Place {place} of {len(item.rivals)}", bool(place != elsewhere)),
            (f" for {tokens.spelled(query, self.setup)[:_SHOWN]!r}: ", False),
            (tokens.spelled(document, self.setup)[:_SHOWN], False),
        )
        return Panel(f"Score {item.score:.4g}", spans=spans)

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        return reranking(pool, context, self)


def _holds_a_score(values: Array) -> bool:
    return values.dtype.kind == "f" and values.size > 0 and values.shape[1:] in ((), (1,), (2,))


TASK = Rank
