"""MiniLM on Cranfield, scored by trec_eval."""

import json
import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.jobs.job import Job, session
from benchmarks.subjects import from_hub
from benchmarks.workspace import Workspace
from quantize_cli.numerics.tensors import Feed

LENGTH = 256


def cranfield(space: Workspace, sources: Path) -> Job:
    model, folder = from_hub(space, "minilm"), space.work / "jobs/cranfield"
    source = sources / "cranfield-trec-dataset"
    folder.mkdir(parents=True, exist_ok=True)
    # The judgements number the queries by their place, and not by the file's own numbers.
    corpus, queries = (
        cranfield_texts(source / "cran.all.1400.xml", "text"),
        cranfield_texts(source / "cran.qry.xml", "title"),
    )
    for name, texts in (("corpus", corpus), ("queries", queries)):
        lines = (json.dumps({"_id": key, "text": text}) for key, text in texts.items())
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    (folder / "qrels.txt").write_text(judged := (source / "cranqrel.trec.txt").read_text())
    tokenizer = Tokenizer.from_file(str(model.parent / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LENGTH)

    def feed(text: str) -> Feed:
        ids = np.array([tokenizer.encode(text).ids])
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    def top_ten(file: Path) -> dict[str, dict[str, float]]:
        run, names = session(file).run, list(corpus)
        asked, held = (
            np.array([run(None, feed(text))[0][0].mean(0) for text in texts.values()])
            for texts in (queries, corpus)
        )
        scores = asked @ (held / np.linalg.norm(held, axis=1, keepdims=True)).T
        return {
            query: {names[place]: float(row[place]) for place in np.argsort(-row)[:10]}
            for query, row in zip(queries, scores, strict=True)
        }

    def score(file: Path) -> dict[str, float]:
        import pytrec_eval

        found, saved = top_ten(file), folder / "float.json"
        if not saved.exists():
            saved.write_text(json.dumps(found if file == model else top_ten(model)))
        kept = [len(x.keys() & found[q].keys()) for q, x in json.loads(saved.read_text()).items()]
        grades = pytrec_eval.parse_qrel(judged.strip().splitlines())
        each = pytrec_eval.RelevanceEvaluator(grades, {"ndcg_cut.10"}).evaluate(found).values()
        ndcg = 100 * float(np.mean([x["ndcg_cut_10"] for x in each]))
        return {"nDCG@10": ndcg, "top ten kept %": 10 * float(np.mean(kept))}

    return Job(
        model,
        ["--task", "embed", "--max-length", LENGTH],
        folder / "corpus.jsonl",
        ["--eval-data", folder / "corpus.jsonl", "--labels", folder],
        score,
        lambda: [feed(text) for text in list(corpus.values())[:32]],
    )


def cranfield_texts(path: Path, element: str) -> dict[str, str]:
    found = re.findall(f"<{element}>(.*?)</{element}>", path.read_text(), re.DOTALL)
    return {str(n): " ".join(text.split()) for n, text in enumerate(found, 1) if text.strip()}
