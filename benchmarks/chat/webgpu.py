"""Each web variant's printed figure against the same figure on WebGPU, on other texts."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks import elsewhere
from benchmarks.chat.scores import divergence
from benchmarks.folders.loops import Decoder, model_file
from benchmarks.hub_feeds import read_table
from benchmarks.jobs.job import session
from benchmarks.workspace import QUANTIZE, Record
from quantize_cli.numerics.affine import decibels

LONG, PADDED, SENTENCES = 160, 40, 16


def _variants(source: Path, work: Path, *flags: object) -> Iterator[tuple[Path, Record]]:
    how = "--target", "web", "--variants", "q8,q4,q4f16,fp16", "-o", work / "ours"
    if not (report := work / "report.json").exists():
        command = [*QUANTIZE, source, *how, *flags, "--report", report]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    for result in json.loads(report.read_text())["results"]:
        yield work / "ours" / result["parts"][0]["file"], result


def _row(result: Record, figures: Record) -> Record:
    return {"file": result["variant"], "MB": result["size"]["quantized_bytes"] / 1e6} | figures


def minilm(data: Path, exports: Path, work: Path) -> Iterator[Record]:
    source, rows = exports / "minilm", read_table(data / "text/stsb_dev.tsv")
    sentences = [row["sentence1"] for row in rows]
    (work / "sentences.txt").write_text("\n".join(sentences[1::2]), "utf-8")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.enable_padding(length=64)
    tokenizer.enable_truncation(64)
    batch = tokenizer.encode_batch(sentences[:: 2 * (len(rows) // 2 // SENTENCES)])
    parts = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: np.array([getattr(x, part) for x in batch]) for name, part in parts.items()}
    real = feed["attention_mask"] > 0
    exact = session(model_file(source, "model")).run(None, feed)[0][real]
    for file, result in _variants(source, work, "--data", work / "sentences.txt"):
        found = {
            "On the CPU": session(file).run(None, feed),
            "On WebGPU": elsewhere.webgpu(file, [feed])[0],
        }
        figures = {
            n: decibels(np.square(exact).sum(), np.square(y[0][real] - exact).sum())
            for n, y in found.items()
        }
        yield _row(result, {"Printed": result["outputs"][0]["pooled_sqnr_db"]} | figures)


def decoder(data: Path, exports: Path, work: Path) -> Iterator[Record]:
    """A long prompt, and a batch of two of which one is padded on the left."""
    source, text = (
        exports / "smollm2-genai",
        (data / "text/wikitext2_test_200k.txt").read_text("utf-8"),
    )
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text[:4000]).ids
    prompts = ids[:LONG], ids[LONG : LONG + PADDED], ids[-PADDED // 2 :]
    exact = [(plain := Decoder(source)).step(x, {}, 0)[0] for x in prompts]
    feeds = [_padded(some, plain) for some in (prompts[:1], prompts[1:])]
    for file, result in _variants(source, work, "--samples", 48):
        kind = np.float16 if "16" in result["variant"] else np.float32
        typed = [
            {n: x.astype(kind) if n.startswith("past") else x for n, x in y.items()} for y in feeds
        ]
        found = {
            "On the CPU": [session(file).run(None, x) for x in typed],
            "On WebGPU": elsewhere.webgpu(file, typed),
        }
        figures = {"Printed": result["agreement"]["figures"]["KL divergence"]}
        for name, outputs in found.items():
            rows = [
                row[mask > 0]
                for y, x in zip(outputs, feeds, strict=True)
                for row, mask in zip(y[0], x["attention_mask"], strict=True)
            ]
            figures[name] = divergence(exact, rows)
        yield _row(result, figures)


def _padded(prompts: Sequence[Sequence[int]], model: Decoder) -> dict[str, np.ndarray]:
    ids = np.array([np.pad(x, (len(prompts[0]) - len(x), 0), constant_values=-1) for x in prompts])
    empty = {name: np.repeat(x, len(ids), axis=0) for name, x in model.empty.items()}
    return empty | {"input_ids": ids.clip(0), "attention_mask": (ids >= 0).astype(np.int64)}


CASES = {"webgpu-minilm": minilm, "webgpu-smollm2": decoder}
