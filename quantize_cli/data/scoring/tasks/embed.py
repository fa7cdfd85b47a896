"""nDCG@10 on queries with relevance judgements, or Spearman's correlation on scored pairs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.judgements import read_judgements
from quantize_cli.data.formats.numbers import parse_number
from quantize_cli.data.formats.tables import column_key
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.scoring.labels import members_of
from quantize_cli.data.scoring.truth import Scoring, items, members
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool, open_source
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.support.files import list_files
from quantize_cli.tasks.kinds.embed import NEIGHBOURS, Embed, ranked
from quantize_cli.tasks.task import Metric

_EXPECTED = (
    "a folder with a file named queries and one named qrels, or else the evaluation table "
    "itself, with two texts and a score in each row"
)
_IDS = ("id", "queryid", "qid", "docid", "docno", "corpusid", "pid")
_SCORES = ("score", "similarity", "label")
_USELESS = 0.05  # Of either score. A model that suits the data gets several times this.


def scoring(pool: Pool, context: Context, task: Embed) -> Scoring | None:
    path, first = context.options.labels, list(members_of(replace(pool, samples=pool.samples[:2])))
    is_the_data = path is None or any(path.samefile(file) for file in pool.files)
    is_paired = len(first) > 1 and first[0].where == first[1].where
    if is_the_data and is_paired and _cell(first[0], _SCORES) is not None:
        return _pairs(pool, task)
    return (
        None
        if path is None
        else _retrieval(path if path.is_dir() else path.parent, pool, context, task)
    )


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
