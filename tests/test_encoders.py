"""Whole runs on encoders, from the first command. Each figure is held against an outside one."""

import json
import math

import numpy as np
import pytest
import pytrec_eval
import scipy.stats
from seqeval.metrics import f1_score

import quantize_cli
from quantize_cli import InputError
from quantize_cli.report.page import render_html
from tests.models import encoders
from tests.models.encoders import CLS, MASK, QUERY, SEP, TAGS, feed, text, words
from tests.models.folders import WIDTH, session

RNG = np.random.default_rng(0)
ROUGH = {"weights": "int4", "effort": "fast", "threads": 1}
"""Coarse enough to change some answers."""


def lines(path, rows):
    path.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in rows))
    return path


def quantized(source, data, **options):
    """The result, and a function each for the float model and the written one."""
    out = source.with_name("out")
    result = quantize_cli.quantize(source, data, output=out, **ROUGH | options)
    assert "The worst samples" in render_html([result])
    runs = [session(x).run for root in (source, out) for x in root.glob("onnx/model.onnx")]
    return result, *(lambda fed, run=run: run(None, fed) for run in runs)


def other_texts(folder):
    return lines(folder / "other.txt", (text(words(RNG)) for _ in range(20)))


@pytest.mark.parametrize("labels", ["column", "lists", "qrels"])
def test_a_reranker_is_judged_by_the_order_of_each_querys_documents(labels, tmp_path):
    source = encoders.classifier(tmp_path / "m")
    lists = [(words(RNG), [words(RNG) for _ in range(12)]) for _ in range(20)]
    grades = {f"q{q}": {f"d{q}.{d}": int(d < 3) for d in range(12)} for q in range(20)}
    rows = [
        {"query": text(query), "document": text(document), "label": int(d < 3)}
        for query, documents in lists
        for d, document in enumerate(documents)
    ]
    options = {}
    if labels == "lists":
        texts = [(text(query), list(map(text, documents))) for query, documents in lists]
        rows = [{"query": query, "positive": x[:3], "negative": x[3:]} for query, x in texts]
    elif labels == "qrels":
        ids = [(q, d, grade) for q, own in grades.items() for d, grade in own.items()]
        rows = [
            x | {"query_id": q, "doc_id": d, "label": 0}
            for x, (q, d, _) in zip(rows, ids, strict=True)
        ]
        options["labels"] = lines(tmp_path / "qrels.txt", (f"{q} 0 {d} {x}" for q, d, x in ids))
    others = ({"query": text(words(RNG)), "document": text(words(RNG))} for _ in range(20))
    data, checked = lines(tmp_path / "a.jsonl", others), lines(tmp_path / "b.jsonl", rows)
    result, *runs = quantized(source, data, eval_data=checked, **options)
    exact, found = ([[run(feed(q, d))[0].item() for d in x] for q, x in lists] for run in runs)
    tau = np.mean([x.statistic for x in map(scipy.stats.kendalltau, exact, found)])
    assert (result.agreement.task, result.agreement.count) == ("rank", 20 * 66)
    assert result.agreement.percent == pytest.approx(100 * tau) and tau < 1
    run = {
        q: dict(zip(own, x, strict=True)) for (q, own), x in zip(grades.items(), found, strict=True)
    }
    each = pytrec_eval.RelevanceEvaluator(grades, {"ndcg_cut.10"}).evaluate(run).values()
    assert result.task.quantized_score == pytest.approx(np.mean([x["ndcg_cut_10"] for x in each]))


def test_a_few_of_many_pairs_are_drawn_in_lists_and_hold_the_floor(tmp_path):
    queries = [words(RNG) for _ in range(100)]
    rows = ({"query": text(q), "document": text(words(RNG))} for q in queries for _ in range(20))
    source = encoders.classifier(tmp_path / "m")
    result, *runs = quantized(source, lines(tmp_path / "a.jsonl", rows), weights=None, effort=None)
    assert result.agreement.count == 16 * math.comb(8, 2) and not result.next_step
    lists = [[feed(q, words(RNG)) for _ in range(10)] for q in (words(RNG) for _ in range(40))]
    scores = ([[run(x)[0].item() for x in own] for own in lists] for run in runs)
    tau = 100 * np.mean([x.statistic for x in map(scipy.stats.kendalltau, *scores)])
    assert result.agreement.low <= tau <= result.agreement.high and result.agreement.percent > 97


def test_scored_pairs_that_share_no_query_make_one_list(tmp_path):
    pairs = [(words(RNG), words(RNG), RNG.uniform(0, 5)) for _ in range(60)]
    rows = [{"sentence1": text(a), "sentence2": text(b), "score": x} for a, b, x in pairs]
    given = lines(tmp_path / "a.jsonl", rows[:20]), lines(tmp_path / "b.jsonl", rows[20:])
    result, _, run = quantized(encoders.classifier(tmp_path / "m"), given[0], eval_data=given[1])
    found = [(run(feed(a, b))[0].item(), x) for a, b, x in pairs[20:]]
    assert (result.agreement.count, result.task.name) == (math.comb(40, 2), "Spearman")
    assert result.task.quantized_score == pytest.approx(scipy.stats.spearmanr(found).statistic)


def test_one_score_for_a_single_text_is_no_ranking(tmp_path):
    source, data = encoders.classifier(tmp_path / "m"), other_texts(tmp_path)
    result = quantize_cli.quantize(source, data, **ROUGH)
    assert result.agreement is None and "give --task signal" in " ".join(result.warnings)
    with pytest.raises(InputError, match="needs a query and a document"):
        quantize_cli.quantize(source, data, task="rank", **ROUGH)


def conll(sentences, tags, gap=" "):
    yield from (f"-DOCSTART-{gap}-X-{gap}O", "")
    for sentence, own in zip(sentences, tags, strict=True):
        yield from (*(f"w{n}{gap}NN{gap}{x}" for n, x in zip(sentence, own, strict=True)), "", " ")


def tagged_json(sentences, tags, number=str):
    for sentence, own in zip(sentences, tags, strict=True):
        yield {"id": "1", "tokens": text(sentence).split(), "ner_tags": list(map(number, own))}


TAGGED = {
    "a.conll": conll,
    "a.txt": conll,
    "a.tsv": lambda *given: conll(*given, "\t"),
    "names.jsonl": tagged_json,
    "own.json": lambda *given: tagged_json(*given, TAGS.index),
    "conll2003.jsonl": lambda *given: tagged_json(*given, [*TAGS[:3], "", "", *TAGS[3:]].index),
}


@pytest.mark.parametrize("name", TAGGED)
def test_a_tagger_is_judged_by_whole_entities_as_seqeval_counts_them(name, tmp_path):
    source, sentences = encoders.tagger(tmp_path / "m"), [words(RNG) for _ in range(80)]

    def tags(run):
        return [[TAGS[n] for n in run(feed(x))[0][0, 1:-1].argmax(1)] for x in sentences]

    exact = tags(lambda fed: session(source / "onnx/model.onnx").run(None, fed))
    truth = [["O", *own[1:]] for own in exact]
    checked = lines(tmp_path / name, TAGGED[name](sentences, truth))
    result, _, run = quantized(source, other_texts(tmp_path), eval_data=checked)
    assert result.agreement.task == "tag" and result.agreement.percent < 99
    assert result.agreement.percent == pytest.approx(100 * f1_score(exact, tags(run)))
    scores = result.task.float_score, result.task.quantized_score
    assert scores == pytest.approx((f1_score(truth, exact), f1_score(truth, tags(run))))


def test_a_gate_on_a_tagger_holds_for_its_rare_entities(tmp_path):
    source = encoders.tagger(tmp_path / "m")
    data = lines(tmp_path / "a.txt", (text(words(RNG, 20, 20)) for _ in range(256)))
    result, *runs = quantized(source, data, effort=None, min_agreement=93)
    fresh = [feed(words(RNG, 20, 20)) for _ in range(300)]
    tags = ([[TAGS[n] for n in run(x)[0][0, 1:-1].argmax(1)] for x in fresh] for run in runs)
    assert result.status == "ok" and f1_score(*tags) > 0.93
    assert (result.data.calibration_samples, result.data.check_samples) == (64, 192)


def test_tags_that_do_not_fit_their_words_are_refused(tmp_path):
    rows = [{"tokens": ["w11", "w12"], "tags": ["O"]}] * 3
    source, data = encoders.tagger(tmp_path / "m"), other_texts(tmp_path)
    with pytest.raises(InputError, match="line 1: has 1 tags for 2 words"):
        quantized(source, data, eval_data=lines(tmp_path / "a.jsonl", rows))
    with pytest.raises(InputError, match="not in CoNLL's format"):
        quantized(source, lines(tmp_path / "a.conll", ["some words", "and more"]))


@pytest.mark.parametrize("name", ["squad.json", "rows.jsonl"])
def test_a_reader_is_judged_by_its_answers(name, tmp_path):
    source = encoders.reader(tmp_path / "m")
    pairs = [(words(RNG), words(RNG, 40, 60)) for _ in range(60)]

    def answers(run):
        for question, context in pairs:
            starts, ends = (y[0, len(question) + 2 : -1] for y in run(feed(question, context)))
            spans = ((a, b) for a in range(len(context)) for b in range(a, len(context))[:30])
            first, last = max(spans, key=lambda x: starts[x[0]] + ends[x[1]])
            yield context[first : last + 1]

    exact = list(answers(lambda fed: session(source / "onnx/model.onnx").run(None, fed)))
    # Half of the answers have one more word than the model finds.
    truths = [f"The {text(own + [999] * (n % 2))}." for n, own in enumerate(exact)]
    rows = [
        {"question": text(q), "context": text(c), "answers": {"text": ["w1", x]}}
        for (q, c), x in zip(pairs, truths, strict=True)
    ]
    if name == "squad.json":
        asked = [
            [{"question": x["question"], "answers": [{"text": t} for t in x["answers"]["text"]]}]
            for x in rows
        ]
        paragraphs = [
            {"context": x["context"], "qas": qas} for x, qas in zip(rows, asked, strict=True)
        ]
        rows = [{"version": "1.1", "data": [{"title": "t", "paragraphs": paragraphs}]}]
    others = ({"question": text(words(RNG)), "context": text(words(RNG))} for _ in range(20))
    data = lines(tmp_path / "a.jsonl", others)
    result, _, run = quantized(source, data, eval_data=lines(tmp_path / name, rows))
    same = np.mean([a == b for a, b in zip(exact, answers(run), strict=True)])
    assert result.agreement.task == "span" and same < 1
    assert result.agreement.percent == pytest.approx(100 * same)
    f1 = np.mean([2 * len(own) / (2 * len(own) + n % 2) for n, own in enumerate(exact)])
    assert result.task.float_score == pytest.approx(f1)
    assert result.task.beside["exact match"][0] == 0.5


def test_several_labels_at_once_are_each_a_decision(tmp_path):
    names, sentences = ["red", "green", "blue", "grey"], [words(RNG) for _ in range(100)]
    source = encoders.classifier(tmp_path / "m", names, problem_type="multi_label_classification")
    run = session(source / "onnx/model.onnx").run
    exact = np.vstack([run(None, feed(x))[0] for x in sentences]) > 0
    rows = (
        f'{text(x)},"{",".join(np.compress(on, names))}"'
        for x, on in zip(sentences, exact, strict=True)
    )
    checked = lines(tmp_path / "a.csv", ["text,labels", *rows])
    result, _, run = quantized(source, other_texts(tmp_path), eval_data=checked)
    found = np.vstack([run(feed(x))[0] for x in sentences]) > 0
    assert result.agreement.count == exact.size
    assert result.agreement.percent <= 100 * np.mean(exact == found) < 100
    f1 = 2 * (exact & found).sum() / (exact.sum() + found.sum())
    assert (result.task.float_score, result.task.quantized_score) == pytest.approx((1, f1))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def shared_neighbours(*scores):
    own = np.eye(len(scores[0]), dtype=bool)
    one, other = (np.argsort(np.where(own, np.inf, -x))[:, :10] for x in scores)
    return 10 * np.mean([len(set(a) & set(b)) for a, b in zip(one, other, strict=True)])


@pytest.mark.parametrize("likeness", ["cosine", "dot"])
def test_an_embedder_goes_through_its_prompt_pooling_and_modules(likeness, tmp_path):
    weight, bias = RNG.normal(size=(8, WIDTH)).astype("f") / 4, RNG.normal(size=8).astype("f")
    modules = {
        "1_Pooling": ({"pooling_mode": "mean", "include_prompt": False}, None),
        "2_Dense": ({"in_features": WIDTH}, {"linear.weight": weight, "linear.bias": bias}),
    }
    settings = {"prompts": {"query": "find : "}, "default_prompt_name": "query"}
    source = encoders.embedder(tmp_path / "m", modules, similarity_fn_name=likeness, **settings)
    sentences = [words(RNG) for _ in range(60)]
    checked = lines(tmp_path / "a.txt", map(text, sentences))
    result, *runs = quantized(source, other_texts(tmp_path), eval_data=checked)
    pooled = (
        np.array([run(feed([8, 9, *x]))[0][0, 3:].mean(0) for x in sentences]) for run in runs
    )
    vectors = [np.tanh(x @ weight.T + bias) for x in pooled]
    vectors = list(map(unit, vectors)) if likeness == "cosine" else vectors
    assert result.agreement.percent == pytest.approx(shared_neighbours(*(x @ x.T for x in vectors)))


def colbert(folder):
    weight = RNG.normal(size=(16, WIDTH)).astype("f")
    dense = {"in_features": WIDTH, "activation_function": "torch.nn.modules.linear.Identity"}
    settings = {"query_prefix": "[Q] ", "document_prefix": "[D] ", "query_length": 16}
    modules = {"1_Dense": (dense, {"linear.weight": weight})}
    return encoders.embedder(folder, modules, **settings), weight


def expanded(query):
    ids = np.array([[CLS, QUERY, *query, SEP, *[MASK] * (13 - len(query))]])
    return {"input_ids": ids, "attention_mask": (ids != MASK).astype(int)}


def test_colbert_is_judged_by_all_its_vectors_those_that_fill_a_query_included(tmp_path):
    (source, weight), queries = colbert(tmp_path / "m"), [words(RNG) for _ in range(60)]
    checked = lines(tmp_path / "a.csv", ["query", *map(text, queries)])
    result, *runs = quantized(source, other_texts(tmp_path), eval_data=checked)
    vectors = (unit(np.vstack([run(expanded(x))[0] for x in queries]) @ weight.T) for run in runs)
    scores = (np.einsum("atw,bsw->abts", x, x).max(axis=3).sum(axis=2) for x in vectors)
    assert result.agreement.percent == pytest.approx(shared_neighbours(*scores))


@pytest.mark.parametrize(("filler", "counts"), [(MASK, True), (encoders.PAD, False)])
def test_a_masked_position_sets_ranges_only_if_it_holds_a_real_token(filler, counts, tmp_path):
    g = encoders.Graph()
    ids, _ = (g.input(x, encoders.INT, "batch", "tokens") for x in ("input_ids", "attention_mask"))
    table = RNG.normal(size=(512, WIDTH)) * np.where(np.arange(512) == filler, 30, 1)[:, None]
    y = g.dense(g.op("Gather", table, ids), "dense")
    g.output(g.op("Identity", y, out="vectors"), "batch", "tokens", WIDTH)
    g.save(tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"pad_token_id": 0}')
    feeds = [expanded(words(RNG)) for _ in range(32)]
    for fed in feeds:
        fed["input_ids"][fed["attention_mask"] == 0] = filler
    result = quantize_cli.quantize(tmp_path / "model.onnx", feeds, effort="fast", threads=1)
    assert (result.tensors[0].maximum > 30) == counts


def tower_vectors(folder, pictures, texts):
    found = {}
    for file in folder.glob("onnx/*.onnx"):
        loaded = session(file)
        for fed in ({"pixel_values": pictures, **feed(x)} for x in texts):
            own = {x.name: fed[x.name] for x in loaded.get_inputs()}
            for output, y in zip(loaded.get_outputs(), loaded.run(None, own), strict=True):
                found.setdefault(output.name, []).append(unit(y))
    return found["image_embeds"][0], np.vstack(found["text_embeds"])


@pytest.mark.parametrize(("files", "count"), [(1, 9), (2, 100), (2, 40), (1, 100)])
def test_two_towers_take_any_numbers_and_each_gets_its_speed(files, count, tmp_path):
    source, captions = encoders.towers(tmp_path / "m", files), [words(RNG) for _ in range(count)]
    pictures = encoders.photographs(tmp_path / "photos", 40)
    given = [tmp_path / "photos", lines(tmp_path / "captions.txt", map(text, captions))]
    result, *_ = quantized(source, given)
    assert result.agreement.task == "match" and set(result.speed.phases) == {"pictures", "texts"}
    found = quantize_cli.compare(source, tmp_path / "out", given).agreement
    sides = (tower_vectors(x, pictures, captions) for x in (source, tmp_path / "out"))
    best = [np.hstack([(x @ y.T).argmax(axis) for axis in (0, 1)]) for x, y in sides]
    assert found.count == 40 + count
    assert found.percent == pytest.approx(100 * np.mean(best[0] == best[1]))


@pytest.mark.parametrize("labels", ["numbers", "words", "captions"])
def test_two_towers_are_scored_on_classes_or_on_captions(labels, tmp_path):
    source, texts = encoders.towers(tmp_path / "m"), [[20 + n, 300 + n] for n in range(70)]
    pictures, vectors = tower_vectors(source, encoders.photographs(tmp_path / "photos", 40), texts)
    best = (pictures @ vectors.T).argmax(1)
    truth = np.where(np.arange(40) % 4, best, (best + 1) % 70)
    name = {"numbers": str, "words": lambda n: f"W{20 + n}", "captions": lambda n: text(texts[n])}
    rows = (f"{number}.png,{name[labels](kind)}" for number, kind in enumerate(truth))
    table = lines(
        tmp_path / "t.csv", ["file,caption" if labels == "captions" else "file,label", *rows]
    )
    listed = table if labels == "captions" else lines(tmp_path / "c.txt", map(text, texts))
    options = {"labels": table, "threads": 1}
    score = quantize_cli.compare(source, source, [tmp_path / "photos", listed], **options).task
    scores, right = pictures @ vectors[used := np.unique(truth)].T, truth[:, None] == used
    both = (
        right[range(40), scores.argmax(1)].mean(),
        right[scores.argmax(0), range(len(used))].mean(),
    )
    assert score.float_score == pytest.approx(np.mean(both) if labels == "captions" else 0.75)


def test_pictures_for_the_evaluation_go_with_the_texts_of_the_data(tmp_path):
    encoders.photographs(tmp_path / "many", 60), encoders.photographs(tmp_path / "few", 20)
    given = [tmp_path / "many", other_texts(tmp_path)]
    result, *_ = quantized(encoders.towers(tmp_path / "m"), given, eval_data=tmp_path / "few")
    assert result.agreement.count == 20 + 20


def test_prepared_pictures_still_go_beside_a_file_of_texts(tmp_path):
    np.save(tmp_path / "x.npy", encoders.photographs(tmp_path / "photos", 20))
    given = [f"pixel_values={tmp_path / 'x.npy'}", f"input_ids={other_texts(tmp_path)}"]
    assert quantized(encoders.towers(tmp_path / "m"), given)[0].agreement.task == "match"


def test_a_tower_that_gets_nothing_is_named(tmp_path):
    with pytest.raises(InputError, match="two towers, so it needs pictures too"):
        quantize_cli.quantize(encoders.towers(tmp_path / "m"), other_texts(tmp_path))
