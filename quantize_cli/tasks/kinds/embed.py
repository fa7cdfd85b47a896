"""A vector for each text or picture, used to find its nearest neighbours."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from quantize_cli.data.preprocess.configs import two_tower_config
from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.numerics.padding import READ
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.support.lazy import evenly
from quantize_cli.tasks import decisions, drawing, tokens
from quantize_cli.tasks.labels.retrieval import ranked, searching
from quantize_cli.tasks.modules import Modules, unit_length
from quantize_cli.tasks.signal.views import FEATURES
from quantize_cli.tasks.task import Tally, Task, TaskSetup

NEIGHBOURS = 10
_MOST_PROBES = 1024  # Each is compared with every sample, and more narrow the interval little.
_MOST_PROBING_VECTORS = 8192  # The same, where each has many.
_FAR = 10  # Times the usual loss. A vector that moves further has no more neighbours to lose.
_ENCODERS = ("VisionModel", "TextModel", "ModelWithProjection", "Dinov2Model", "DINOv3ViTModel")
"""Architectures that give one vector for each sample, though no pooling config says so."""


class Embed(Task[Array]):
    """An item is a vector or, for ColBERT, one for each token. For a cosine, of length 1."""

    measure = "shared nearest neighbours"
    unit = "neighbours"
    floor = 95.0
    enough = 100
    reads_features = True

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        expected = "vectors as batch x width, or as batch x tokens x width"
        name = self.first_output(answer, _holds_vectors, expected)
        words = ("embed", "pooler") if _encoder(setup) else ("embed",)
        pooled = [n for word in words for n, y in answer.items() if word in n and y.ndim == 2]
        self.outputs = (pooled[0] if pooled and not setup.embedder.by_token else name,)
        values, self._modules = answer[self.outputs[0]], None
        if values.ndim == 3:
            self._modules = Modules(setup, values.shape[2])
            self.detail = self._modules.detail
        self._likeness = str(setup.embedder.settings.get("similarity_fn_name")).lower()

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        if setup.embedder.by_token:
            return "its sentence-transformers config describes ColBERT"
        pools = any(module.kind == "Pooling" for module in setup.embedder.modules)
        found = "it has sentence-transformers' pooling config" if pools else _encoder(setup)
        return None if setup.has_towers else found

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        name = self.outputs[0].lower()
        return "--task embed" if FEATURES.search(name) and not name.startswith("state") else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Array]:
        values = np.nan_to_num(answer[self.outputs[0]].astype(np.float32), posinf=0, neginf=0)
        vectors = list(values.reshape(len(values), -1))
        if self._modules:
            if self.setup.embedder.by_token and READ in feed:
                feed = {"mask": feed[READ], **feed}
            rows, texts = decisions.real_rows(values, feed), tokens.id_rows(feed)
            has_ids = list(map(len, texts)) == list(map(len, rows))
            vectors = [self._modules(x, texts[i] if has_ids else None) for i, x in enumerate(rows)]
        width = self.setup.embedder.settings.get("truncate_dim")
        vectors = [x[..., :width] for x in vectors] if isinstance(width, int) else vectors
        is_cosine = self._likeness not in ("dot", "euclidean", "manhattan")
        return list(map(unit_length, vectors)) if is_cosine else vectors

    def similar(self, items: Sequence[Array]) -> Callable[[Array], Array]:
        """With many vectors each, the sum of each one's best match, which is ColBERT's MaxSim."""
        held = np.vstack(items)
        starts = np.cumsum([0, *(len(np.atleast_2d(item)) for item in items[:-1])])

        def scores(item: Array) -> Array:
            if self._likeness in ("euclidean", "manhattan"):
                order = 1 + (self._likeness == "euclidean")
                return np.asarray(-np.linalg.norm(held - item, order, axis=1))
            best = np.maximum.reduceat(np.atleast_2d(item) @ held.T, starts, axis=1)
            return np.asarray(best.sum(axis=0))

        return scores

    def tally(self, exact: Array, found: Array) -> Tally:
        loss = float(np.square(found - exact).sum() / (np.square(exact).sum() or 1))
        return Tally(0, 0, loss, 1, np.array([_cosine(exact, found), 0]))

    def tallies(self, pairs: Iterable[tuple[Array, Array]]) -> list[Tally]:
        """Each sample's neighbours are sought among the others, by each model's own vectors."""
        exact, found = zip(*pairs, strict=True)
        tallies = super().tallies(zip(exact, found, strict=True))
        most = _FAR * float(np.median([x.loss for x in tallies])) or np.inf
        tallies = [x._replace(loss=min(x.loss, most)) for x in tallies]
        # Copies only tie.
        distinct = sorted({exact[i].tobytes(): i for i in reversed(range(len(exact)))}.values())
        # Among few samples, ten neighbours would be the same ones by chance.
        count = min(NEIGHBOURS, (len(distinct) + 2) // 5)
        sides = [(x, self.similar([x[index] for index in distinct])) for x in (exact, found)]
        cutoffs = range(count - count // 2, count + count // 2 + 1)
        each = np.mean([len(np.atleast_2d(item)) for item in exact])
        probes = min(_MOST_PROBES, int(_MOST_PROBING_VECTORS / each) + 1)
        for probe in evenly(range(len(distinct)), probes) if count else ():
            own = tallies[index := distinct[probe]]
            one, other = (
                [i for i in ranked(scores(x[index]), 2 * count) if i != probe]
                for x, scores in sides
            )
            lost = {n: len(set(one[:n]) - set(other[:n])) for n in cutoffs}
            extra = np.array([own.extra[0], np.mean(list(lost.values()))])
            tallies[index] = own._replace(units=count, agreed=count - lost[count], extra=extra)
        return tallies

    def forecast(self, total: Tally) -> Callable[[Tally], float]:
        """Whether two swap at one rank is chance, which the ranks on both sides average out."""
        return lambda tally: float(1 - tally.extra[1] / tally.units)

    def figures(self, total: Tally) -> dict[str, float]:
        return {"cosine": float(total.extra[0] / total.weight)}

    def panel(self, item: Array, other: Array, feed: Feed) -> Panel:
        texts = tokens.id_rows(feed)[: bool(self.setup.alphabet())]
        spans = tuple((tokens.spelled(ids, self.setup), False) for ids in texts)
        picture = drawing.jpeg(drawing.shown(feed, self.setup.bgr))
        caption = f"Cosine with the other model's vector: {_cosine(item, other):.4f}"
        return Panel(caption, picture, spans)

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        return searching(pool, context, self, self.similar)


def _encoder(setup: TaskSetup) -> str | None:
    return setup.architecture(*_ENCODERS) or two_tower_config(setup.config)


def _cosine(first: Array, second: Array) -> float:
    return float(unit_length(first.ravel()) @ unit_length(second.ravel()))


def _holds_vectors(values: Array) -> bool:
    flat = values.ndim in (2, 3) or (values.ndim == 4 and values.shape[2:] == (1, 1))
    return values.dtype.kind == "f" and flat and values.size > len(values)


TASK = Embed
