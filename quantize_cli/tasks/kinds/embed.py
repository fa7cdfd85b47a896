"""A vector for each text or picture, used to find its nearest neighbours."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.judgements import read_judgements
from quantize_cli.data.formats.numbers import parse_number
from quantize_cli.data.formats.tables import column_key
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool, open_source
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.support.files import list_files
from quantize_cli.support.lazy import evenly
from quantize_cli.tasks import decisions, drawing
from quantize_cli.tasks.labels.find import members_of
from quantize_cli.tasks.labels.truth import items, members
from quantize_cli.tasks.signal.views import FEATURES
from quantize_cli.tasks.task import Tally, Task, TaskSetup

NEIGHBOURS = 10
_MOST_PROBES = 1024  # Each is compared with every sample, and more narrow the interval little.
_FAR = 10  # Times the usual loss. A vector that moves further has no more neighbours to lose.
_POOLINGS: Mapping[str, Callable[[Array], Array]] = {
    "cls": lambda tokens: tokens[0],
    "mean": lambda tokens: tokens.mean(axis=0),
    "max": lambda tokens: tokens.max(axis=0),
    "mean_sqrt_len": lambda tokens: tokens.sum(axis=0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}
_EXPECTED = (
    "a folder with a file named queries and one named qrels, or else the evaluation table "
    "itself, with two texts and a score in each row"
)
_IDS = ("id", "queryid", "qid", "docid", "docno", "corpusid", "pid")
_SCORES = ("score", "similarity", "label")
_USELESS = 0.05  # Of either score. A model that suits the data gets several times this.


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
        return Tally(0, 0, loss, 1, np.array([exact @ found, 0]))

    def tallies(self, pairs: Iterable[tuple[Array, Array]]) -> list[Tally]:
        """Each sample's neighbours are sought among the others, by each model's own vectors."""
        exact, found = map(np.array, zip(*pairs, strict=True))
        tallies = super().tallies(zip(exact, found, strict=True))
        most = _FAR * float(np.median([x.loss for x in tallies])) or np.inf
        tallies = [x._replace(loss=min(x.loss, most)) for x in tallies]
        distinct = np.sort(np.unique(exact, axis=0, return_index=True)[1])  # Copies only tie.
        # Among few samples, ten neighbours would be the same ones by chance.
        count = min(NEIGHBOURS, (len(distinct) + 2) // 5)
        sides = exact[distinct], found[distinct]
        cutoffs = range(count - count // 2, count + count // 2 + 1)
        for probe in evenly(range(len(distinct)), _MOST_PROBES) if count else ():
            one, other = ([i for i in ranked(x[probe], x, 2 * count) if i != probe] for x in sides)
            lost = {n: len(set(one[:n]) - set(other[:n])) for n in cutoffs}
            own = tallies[index := distinct[probe]]
            extra = np.array([own.extra[0], np.mean(list(lost.values()))])
            tallies[index] = own._replace(units=count, agreed=count - lost[count], extra=extra)
        return tallies

    def forecast(self, total: Tally) -> Callable[[Tally], float]:
        """Whether two swap at one rank is chance, which the ranks on both sides average out."""
        return lambda tally: float(1 - tally.extra[1] / tally.units)

    def figures(self, total: Tally) -> dict[str, float]:
        return {"cosine": float(total.extra[0] / total.weight)}

    def panel(self, item: Array, other: Array, feed: Feed) -> Panel:
        words, ids = self.setup.alphabet(), decisions.token_ids(feed)
        known = () if ids is None else (i for i in ids[0] if 0 <= i < len(words))
        spans = (("".join(words[index] for index in known), False),)
        picture = drawing.jpeg(drawing.shown(feed, self.setup.bgr))
        return Panel(f"Cosine with the other model's vector: {item @ other:.4f}", picture, spans)

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """nDCG@10 on queries with judgements, or Spearman's correlation on scored pairs."""
        path = context.options.labels
        first = list(members_of(replace(pool, samples=pool.samples[:2])))
        is_the_data = path is None or any(path.samefile(file) for file in pool.files)
        is_paired = len(first) > 1 and first[0].where == first[1].where
        if is_the_data and is_paired and _cell(first[0], _SCORES) is not None:
            return _pairs(pool, self)
        if path is None:
            return None
        return _retrieval(path if path.is_dir() else path.parent, pool, context, self)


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


def _cell(sample: Sample, names: Sequence[str]) -> str | None:
    cells = {column_key(name): value for name, value in (sample.cells or {}).items()}
    return next((cells[name] for name in names if name in cells), None)


def _id(sample: Sample) -> str:
    """Its id column, or else its line's number, or else its file's name."""
    line = sample.where.rpartition(", line ")
    return _cell(sample, _IDS) or (line[2] if line[1] else Path(sample.file or sample.where).stem)


def _retrieval(folder: Path, pool: Pool, context: Context, task: Embed) -> Scoring:
    named = context.options.labels
    assert named is not None
    is_qrels = named.is_file() and not named.name.lower().startswith("queries")
    files = list_files(folder.parent if folder.name == "qrels" else folder)
    qrels = named if is_qrels else _named(files, "qrel", named)
    grades = read_judgements(qrels, context)
    own = replace(context, options=replace(context.options, text_column=None), text_role="query")
    asked = open_source(_named(files, "queries", named), own, "queries")
    known = set(map(_id, members_of(pool)))
    judged = {q for q, row in grades.items() if any(g > 0 and d in known for d, g in row.items())}
    queries = [x for x in asked.samples if judged.intersection(map(_id, x.parts or [x]))]
    if not queries:
        raise InputError(
            f"{qrels}: no judgement is for one of the queries, such as {_id(asked.samples[0])!r}, "
            f"and a document of {pool.origin}, such as {min(known)!r}. Check the ids."
        )
    context.notes.append(f"{len(queries)} queries are put to {len(known)} documents.")

    def metric(picks: Sequence[Pick]) -> Metric:
        ids = [_id(member) for member in members(picks)]
        count = len(members([pick for pick in picks if pick.index < len(pool.samples)]))

        def score(answers: Sequence[Feed]) -> float:
            vectors = np.array(list(items(task, answers, picks)))
            gains = [
                ndcg([ids[i] for i in ranked(vector, vectors[:count], NEIGHBOURS)], grades[query])
                for query, vector in zip(ids[count:], vectors[count:], strict=True)
                if query in judged
            ]
            return float(np.mean(gains))

        return _reviewed(Metric(f"nDCG@{NEIGHBOURS}", score), "the ids and the pooling")

    return Scoring(metric, queries=queries)


def _named(files: Sequence[Path], word: str, labels: Path) -> Path:
    """BEIR keeps several files in a folder of this name, and the one named test counts."""
    found = [x for x in files if word in x.stem.lower() or word in x.parent.name.lower()]
    found = (
        [x for x in found if x.stem == "test"]
        or [x for x in found if word in x.stem.lower()]
        or found
    )
    if len(found) != 1:
        raise InputError(
            f"--labels {labels}: {len(found)} files there have {word!r} in their names. "
            f"Expected {_EXPECTED}."
        )
    return found[0]


def ndcg(ranking: Sequence[str], grades: Mapping[str, float]) -> float:
    """With the grade itself as the gain, as in trec_eval."""

    def discounted(gains: Sequence[float]) -> float:
        return float(np.clip(gains, 0, None) @ (1 / np.log2(np.arange(len(gains)) + 2)))

    best = sorted(grades.values(), reverse=True)[:NEIGHBOURS]
    return discounted([grades.get(document, 0) for document in ranking]) / discounted(best)


def _pairs(pool: Pool, task: Embed) -> Scoring:
    wanted = {}
    for member in members_of(pool):
        number = parse_number((_cell(member, _SCORES) or "").replace(",", "."))
        if number is None or not np.isfinite(number):
            raise InputError(f"{member.where}: has no score. Give each pair a number.")
        wanted[member.where] = number

    def metric(picks: Sequence[Pick]) -> Metric:
        def score(answers: Sequence[Feed]) -> float:
            rows = defaultdict(list)
            for member, vector in zip(members(picks), items(task, answers, picks), strict=True):
                rows[member.where].append(vector)
            pairs = [(x[0] @ x[1], wanted[row]) for row, x in rows.items() if len(x) == 2]
            return spearman(*np.array(pairs, float).reshape(-1, 2).T)

        return _reviewed(Metric("Spearman", score), "the scores and the pooling")

    return Scoring(metric)


def spearman(first: Array, second: Array) -> float:
    """0 where one side has no order."""
    ranks = []
    for values in (first, second):
        _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((ties.cumsum() - ties / 2)[places] - len(values) / 2)
    return float(ranks[0] @ ranks[1] / (np.prod(np.linalg.norm(ranks, axis=1)) or 1))


def _reviewed(metric: Metric, suspects: str) -> Metric:
    def review(answers: Sequence[Feed]) -> Metric:
        score = metric.score(answers)
        doubt = f"the float model's own {metric.name} is only {score:.3f}. Check {suspects}."
        return replace(metric, doubt=doubt if score < _USELESS else None)

    return replace(metric, review=review)


TASK = Embed
