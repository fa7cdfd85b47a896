"""Each job's data, and its figures on fresh data by code that the tool does not share."""

import json
import re
import shutil
import string
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.hub_feeds import nchw, read_table
from benchmarks.jobs.retrieval import cranfield_texts
from quantize_cli.numerics.tensors import Array, Feed

CANDIDATES = 16
PHOTOGRAPHS = 128


@dataclass(frozen=True)
class Job:
    data: Sequence[Path]
    feeds: Sequence[Feed]  # the fresh ones
    figures: Callable[[list[Any], list[Any]], dict[str, float]]  # of a file's outputs and float's


def reranker(model: Path, data: Path, sources: Path, folder: Path) -> Job:
    """Cranfield's documents that TF-IDF finds for a query. Other queries calibrate."""
    import pytrec_eval
    from scipy.stats import kendalltau
    from sklearn.feature_extraction.text import TfidfVectorizer

    source = sources / "cranfield-trec-dataset"
    corpus = cranfield_texts(source / "cran.all.1400.xml", "text")
    queries = cranfield_texts(source / "cran.qry.xml", "title")
    grades = pytrec_eval.parse_qrel((source / "cranqrel.trec.txt").read_text().strip().splitlines())
    words, ids = TfidfVectorizer().fit(corpus.values()), np.array(list(corpus))
    near = (words.transform(queries.values()) @ words.transform(corpus.values()).T).toarray()
    lists = dict(zip(queries, ids[np.argsort(-near)[:, :CANDIDATES]].tolist(), strict=True))
    rows = (
        {"query": queries[q], "document": corpus[d]} for q in list(lists)[::2] for d in lists[q]
    )
    fresh = list(lists)[1::4]

    def figures(found: list[Any], exact: list[Any]) -> dict[str, float]:
        after, before = (np.reshape(side, (-1, CANDIDATES)) for side in (found, exact))
        run = {
            q: dict(zip(lists[q], x.tolist(), strict=True))
            for q, x in zip(fresh, after, strict=True)
        }
        each = pytrec_eval.RelevanceEvaluator(grades, {"ndcg_cut.10"}).evaluate(run).values()
        return {
            "agreement": 100 * np.mean([x.statistic for x in map(kendalltau, after, before)]),
            "nDCG@10": 100 * np.mean([x["ndcg_cut_10"] for x in each]),
        }

    pairs = _tokenizer(model).encode_batch(
        [(queries[q], corpus[d]) for q in fresh for d in lists[q]]
    )
    return Job(
        [_lines(folder / "pairs.jsonl", map(json.dumps, rows))], _feeds(pairs, True), figures
    )


def ner(model: Path, data: Path, sources: Path, folder: Path) -> Job:
    """WikiText's sentences, which have no labels. The last ones are from other articles."""
    from seqeval.metrics import f1_score

    sentences = [x for paragraph in _paragraphs(data) for x in re.split(r"(?<= \.) ", paragraph)]
    first, later = sentences[:-600], sentences[-600:]
    fresh = _tokenizer(model).encode_batch(first[1::2] + later)
    names = json.loads(model.with_name("config.json").read_text())["id2label"]
    parts = {"agreement": slice(-len(later)), "on other articles": slice(-len(later), None)}

    def figures(found: list[Any], exact: list[Any]) -> dict[str, float]:
        before, after = (
            [[names[str(kind)] for kind in scores[0, 1:-1].argmax(1)] for (scores,) in side]
            for side in (exact, found)
        )
        return {name: 100 * f1_score(before[x], after[x]) for name, x in parts.items()}

    return Job([_lines(folder / "texts.txt", first[::2])], _feeds(fresh, True), figures)


def squad(model: Path, data: Path, sources: Path, folder: Path) -> Job:
    """Questions made by rule: WikiText's sentences, with "what" in place of a name or a number."""
    asked = [
        (f"{sentence[: x.start()]}what{sentence[x.end() : -2]}?", paragraph, x[0])
        for paragraph in _paragraphs(data)
        for sentence in re.split(r"(?<= \.) ", paragraph)
        for x in list(re.finditer(r"(?<= )(\d+|[A-Z]\w+( [A-Z]\w+)*)(?= )", sentence))[:1]
    ]
    fresh = _tokenizer(model).encode_batch([x[:2] for x in asked[-400:]])

    def answers(outputs: list[Any]) -> Iterator[str]:
        for (starts, ends), pair, (_, context, _) in zip(outputs, fresh, asked[-400:], strict=True):
            inside = np.array(pair.sequence_ids) == 1
            allowed = np.tril(np.triu(np.outer(inside, inside)), 29)
            first, last = divmod(np.where(allowed, starts.T + ends, -np.inf).argmax(), len(inside))
            yield context[pair.offsets[first][0] : pair.offsets[last][1]]

    def figures(found: list[Any], exact: list[Any]) -> dict[str, float]:
        after, before = list(answers(found)), answers(exact)
        same = [_normal(a) == _normal(b) for a, b in zip(after, before, strict=True)]
        overlaps = list(map(_overlap, (x[2] for x in asked[-400:]), after))
        return {"agreement": 100 * np.mean(same), "F1": 100 * np.mean(overlaps)}

    paragraphs = [
        {"context": context, "qas": [{"question": question, "answers": [{"text": answer}]}]}
        for question, context, answer in asked[:-400]
    ]
    document = json.dumps({"data": [{"paragraphs": paragraphs}]})
    return Job([_lines(folder / "squad.json", [document])], _feeds(fresh, False), figures)


def _normal(answer: str) -> list[str]:
    """SQuAD's rule."""
    bare = "".join(letter for letter in answer.lower() if letter not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _overlap(truth: str, found: str) -> float:
    wanted, given = Counter(_normal(truth)), Counter(_normal(found))
    return 2 * (wanted & given).total() / ((wanted + given).total() or 1)


def siglip(model: Path, data: Path, sources: Path, folder: Path) -> Job:
    """Each photograph comes with a caption that names its class."""
    from timm.data import ImageNetInfo

    rows, info = read_table(data / "photos/labels.csv"), ImageNetInfo()
    captions = [f"a photo of a {info.index_to_description(int(x['label']))}" for x in rows]
    (folder / "photos").mkdir(exist_ok=True)
    for place, row in enumerate(rows[:PHOTOGRAPHS]):
        shutil.copyfile(data / "photos" / row["file"], folder / f"photos/{place:04}.jpg")
    tokenizer = _tokenizer(model)
    tokenizer.enable_padding(length=64, pad_id=1)

    def feed(row: dict[str, str], caption: str) -> Feed:
        image = Image.open(data / "photos" / row["file"]).convert("RGB").resize((224, 224))
        ids = np.array([tokenizer.encode(caption).ids])
        return {"input_ids": ids, "pixel_values": nchw(image, 127.5, 127.5)}

    _, distinct, truth = np.unique(captions[-PHOTOGRAPHS:], return_index=True, return_inverse=True)

    def best(outputs: list[Any]) -> list[Array]:
        texts, pictures = (np.vstack([y[place] for y in outputs]) for place in (2, 3))
        return [(pictures @ texts[distinct].T).argmax(axis) for axis in (1, 0)]

    def figures(found: list[Any], exact: list[Any]) -> dict[str, float]:
        return {
            "agreement": 100 * np.mean(np.hstack(best(found)) == np.hstack(best(exact))),
            "zero-shot top-1": 100 * np.mean(best(found)[0] == truth),
        }

    given = [folder / "photos", _lines(folder / "captions.txt", captions[:PHOTOGRAPHS])]
    return Job(given, list(map(feed, rows[-PHOTOGRAPHS:], captions[-PHOTOGRAPHS:])), figures)


def _paragraphs(data: Path) -> list[str]:
    text = (data / "text/wikitext2_test_200k.txt").read_text("utf-8")
    lines = (re.sub(r" @(.)@ ", r"\1", x).replace("<unk> ", "").strip() for x in text.split("\n"))
    return [line for line in lines if line and not line.startswith("=")]


def _lines(path: Path, lines: Any) -> Path:
    path.write_text("\n".join(lines), "utf-8")
    return path


def _tokenizer(model: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model.with_name("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    return tokenizer


def _feeds(encodings: Sequence[Any], has_types: bool) -> list[Feed]:
    fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
    fields |= {"token_type_ids": "type_ids"} if has_types else {}
    return [{name: np.array([getattr(x, key)]) for name, key in fields.items()} for x in encodings]


JOBS = {job.__name__: job for job in (reranker, ner, squad, siglip)}
