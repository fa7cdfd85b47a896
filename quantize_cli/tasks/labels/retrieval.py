"""Scores for search: nDCG against judgements of relevance, and Spearman's on scored pairs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quantize_cli.data.formats.judgements import DOCUMENT_IDS, GRADES, QUERY_IDS, read_judgements
from quantize_cli.data.formats.numbers import parse_number
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool, open_source
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.support.files import list_files
from quantize_cli.tasks.labels.find import members_of
from quantize_cli.tasks.labels.truth import items, members, reviewed
from quantize_cli.tasks.task import Task

Similar = Callable[[Sequence[Array]], Callable[[Array], Array]]
"""Given a collection's vectors, a function from one more to its likeness to each of them."""
DEPTH = 10
_EXPECTED = (
    "a folder with a file named queries and one named qrels, or else the evaluation table "
    "itself, with two texts and a score in each row"
)
_IDS = ("id", "queryid", "qid", "docid", "docno", "corpusid", "pid")
_SCORES = ("score", "similarity", "label")
_USELESS = 0.05  # Of either score. A model that suits the data gets several times this.


def searching(pool: Pool, context: Context, task: Task[Any], similar: Similar) -> Scoring | None:
    """An embedder's: nDCG@10 on queries with judgements, or Spearman's on scored pairs."""
    path = context.options.labels
    first = list(members_of(replace(pool, samples=pool.samples[:2])))
    is_paired = len(first) > 1 and first[0].where == first[1].where
    if pool.holds(path) and is_paired and first[0].cell(_SCORES) is not None:
        return _pairs(pool, task, similar)
    return None if path is None else _retrieval(path, pool, context, task, similar)


def reranking(pool: Pool, context: Context, task: Task[Any]) -> Scoring | None:
    """A reranker's nDCG@10, by a column of grades or by a file of judgements."""
    path, rows = context.options.labels, list(members_of(pool))
    grades: dict[str, dict[str, float]] = defaultdict(dict)
    if path is not None and not pool.holds(path):
        grades |= read_judgements(path, context)

        def keys(row: Sample) -> tuple[str, str]:
            query, document = row.cell(QUERY_IDS), row.cell(DOCUMENT_IDS)
            return query or "", document or ""

    elif path is None and rows[0].cell(GRADES) is None:
        return None
    else:

        def keys(row: Sample) -> tuple[str, str]:
            return row.origin or "", "\n".join(row.texts)

        for row in rows:
            grades[keys(row)[0]][keys(row)[1]] = _number(row, GRADES)
    if not any(grades[query].get(document, 0) > 0 for query, document in map(keys, rows)):
        if path is None and not context.options.needs_score:
            return None
        raise InputError(
            f"{path or pool.origin}: no row of {pool.origin} is judged relevant. Give the table a "
            "column of grades named label, or the columns query_id and doc_id that qrels refer to."
        )
    # A list of one document is in the best order, whatever the model says.
    are_alone = 2 * len({query for query, _ in map(keys, rows)}) > len(rows)

    def metric(picks: Sequence[Pick]) -> Metric:
        def correlation(answers: Sequence[Feed]) -> float:
            wanted = [grades[query].get(x, 0) for query, x in map(keys, members(picks))]
            found = [item.score for item in items(task, answers, picks)]
            return spearman(np.array(found), np.array(wanted))

        def score(answers: Sequence[Feed]) -> float:
            lists: dict[str, dict[str, float]] = defaultdict(dict)
            for row, item in zip(members(picks), items(task, answers, picks), strict=True):
                lists[keys(row)[0]][keys(row)[1]] = item.score
            gains = [
                ndcg(sorted(own, key=own.__getitem__, reverse=True)[:DEPTH], grades[query])
                for query, own in lists.items()
                if max(grades[query].values(), default=0) > 0
            ]
            return float(np.mean(gains or [0]))

        own = Metric("Spearman", correlation) if are_alone else Metric(f"nDCG@{DEPTH}", score)
        return reviewed(own, "the ids and the grades", _USELESS)

    return Scoring(metric)


def ranked(scores: Array, count: int) -> list[int]:
    """The places of the highest, best first."""
    return [int(index) for index in np.argsort(-scores, kind="stable")[:count]]


def _number(sample: Sample, columns: Sequence[str]) -> float:
    cell = (sample.cell(columns) or "").replace(",", ".")
    number = {"true": 1, "false": 0}.get(cell.lower(), parse_number(cell))
    if number is None or not np.isfinite(number):
        raise InputError(f"{sample.where}: has no score. Give each pair a number.")
    return number


def _id(sample: Sample) -> str:
    """Its id column, or else its line's number, or else its file's name."""
    line = sample.where.rpartition(", line ")
    return sample.cell(_IDS) or (line[2] if line[1] else Path(sample.file or sample.where).stem)


def _retrieval(
    named: Path, pool: Pool, context: Context, task: Task[Any], similar: Similar
) -> Scoring:
    folder = named if named.is_dir() else named.parent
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
            vectors = list(items(task, answers, picks))
            scores = similar(vectors[:count])
            gains = [
                ndcg([ids[i] for i in ranked(scores(vector), DEPTH)], grades[query])
                for query, vector in zip(ids[count:], vectors[count:], strict=True)
                if query in judged
            ]
            return float(np.mean(gains))

        return reviewed(Metric(f"nDCG@{DEPTH}", score), "the ids and the pooling", _USELESS)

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

    best = sorted(grades.values(), reverse=True)[:DEPTH]
    return discounted([grades.get(document, 0) for document in ranking]) / discounted(best)


def _pairs(pool: Pool, task: Task[Any], similar: Similar) -> Scoring:
    wanted = {member.where: _number(member, _SCORES) for member in members_of(pool)}

    def metric(picks: Sequence[Pick]) -> Metric:
        def score(answers: Sequence[Feed]) -> float:
            rows = defaultdict(list)
            for member, vector in zip(members(picks), items(task, answers, picks), strict=True):
                rows[member.where].append(vector)
            pairs = [
                (similar(x[1:])(x[0])[0], wanted[row]) for row, x in rows.items() if len(x) == 2
            ]
            return spearman(*np.array(pairs, float).reshape(-1, 2).T)

        return reviewed(Metric("Spearman", score), "the scores and the pooling", _USELESS)

    return Scoring(metric)


def spearman(first: Array, second: Array) -> float:
    """0 where one side has no order."""
    ranks = []
    for values in (first, second):
        _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((ties.cumsum() - ties / 2)[places] - len(values) / 2)
    return float(ranks[0] @ ranks[1] / (np.prod(np.linalg.norm(ranks, axis=1)) or 1))
