"""A vector for each text or picture, used to find its nearest neighbours."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.support.lazy import evenly
from quantize_cli.tasks import decisions, drawing
from quantize_cli.tasks.signal.views import FEATURES
from quantize_cli.tasks.task import Tally, Task, TaskSetup

NEIGHBOURS = 10
_MOST_PROBES = 1024  # Each is compared with every sample, and more narrow the interval little.
_POOLINGS: Mapping[str, Callable[[Array], Array]] = {
    "cls": lambda tokens: tokens[0],
    "mean": lambda tokens: tokens.mean(axis=0),
    "max": lambda tokens: tokens.max(axis=0),
    "mean_sqrt_len": lambda tokens: tokens.sum(axis=0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


class Embed(Task[Array]):
    """An item is a vector of length 1."""

    measure = "shared nearest neighbours"
    unit = "neighbours"
    floor = 95.0
    enough = 100
    reads_features = True

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        expected = "vectors as batch x width, or as batch x tokens x width"
        name = self.first_output(answer, _holds_vectors, expected)
        pooled = [n for n, y in answer.items() if "embed" in n and y.ndim == 2]
        self.outputs = (pooled[0] if pooled else name,)
        self._modes = _modes(setup) or ["mean"]
        if answer[self.outputs[0]].ndim == 3:
            origin = "as its config says" if _modes(setup) else "since no config names another"
            self.detail = f"with {' and '.join(self._modes)} pooling, {origin}"

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        return "it has sentence-transformers' pooling config" if setup.pooling else None

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        name = self.outputs[0].lower()
        return "--task embed" if FEATURES.search(name) and not name.startswith("state") else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Array]:
        values = answer[self.outputs[0]].astype(np.float32)
        if values.ndim == 3:
            rows = decisions.real_rows(values, feed)
            values = np.array([np.hstack([_POOLINGS[m](x) for m in self._modes]) for x in rows])
        values = np.nan_to_num(values.reshape(len(values), -1), posinf=0, neginf=0)
        return list(values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-30))

    def tally(self, exact: Array, found: Array) -> Tally:
        loss = float(np.square(found - exact).sum())
        return Tally(0, 0, loss, 1, np.array([exact @ found]))

    def tallies(self, pairs: Iterable[tuple[Array, Array]]) -> list[Tally]:
        """Each sample's neighbours are sought among the others, by each model's own vectors."""
        exact, found = map(np.array, zip(*pairs, strict=True))
        tallies = super().tallies(zip(exact, found, strict=True))
        distinct = np.sort(np.unique(exact, axis=0, return_index=True)[1])  # Copies only tie.
        # Among few samples, ten neighbours would be the same ones by chance.
        count = min(NEIGHBOURS, (len(distinct) + 2) // 5)
        sides = exact[distinct], found[distinct]
        for probe in evenly(range(len(distinct)), _MOST_PROBES) if count else ():
            nearest = (set(ranked(x[probe], x, count + 1)) - {probe} for x in sides)
            shared = min(len(set.intersection(*nearest)), count)
            index = distinct[probe]
            tallies[index] = tallies[index]._replace(units=count, agreed=shared)
        return tallies

    def figures(self, total: Tally) -> dict[str, float]:
        return {"cosine": float(total.extra[0] / total.weight)}

    def panel(self, item: Array, other: Array, feed: Feed) -> Panel:
        words, ids = self.setup.alphabet(), decisions.token_ids(feed)
        known = () if ids is None else (i for i in ids[0] if 0 <= i < len(words))
        spans = (("".join(words[index] for index in known), False),)
        picture = drawing.jpeg(drawing.shown(feed, self.setup.bgr))
        return Panel(f"Cosine with the other model's vector: {item @ other:.4f}", picture, spans)


def ranked(vector: Array, others: Array, count: int) -> list[int]:
    """The places of the nearest, best first."""
    return [int(index) for index in np.argsort(-(others @ vector), kind="stable")[:count]]


def _holds_vectors(values: Array) -> bool:
    flat = values.ndim in (2, 3) or (values.ndim == 4 and values.shape[2:] == (1, 1))
    return values.dtype.kind == "f" and flat and values.size > len(values)


def _modes(setup: TaskSetup) -> list[str]:
    switches = (key for key, on in setup.pooling.items() if on is True and "pooling_mode_" in key)
    named = setup.pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key in switches
    ]
    modes = [
        str(x).removesuffix("_tokens") for x in (named if isinstance(named, list) else [named])
    ]
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise InputError(
            f"1_Pooling/config.json asks for {unknown[0]!r} pooling. Known are "
            f"{', '.join(_POOLINGS)}; export the model with its pooling inside."
        )
    return modes


TASK = Embed
