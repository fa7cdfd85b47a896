"""Exports two models with sentence-transformers, quantizes them, and opens the results in it.

    python benchmarks/encoders/loaders.py STSB_TSV WORK_FOLDER

Its ONNX backend needs an older transformers, and so an environment of its own. This therefore
imports no other part of the project.
"""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np


def main(table: Path, work: Path) -> None:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    with table.open(encoding="utf-8", newline="") as file:
        pairs = [row[:2] for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)][1:]
    work.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"query": first, "document": second}) for first, second in pairs[::2])
    (work / "pairs.jsonl").write_text("\n".join(rows))
    fresh = pairs[1::8]
    for kind, name, answer in (
        (
            SentenceTransformer,
            "sentence-transformers/all-MiniLM-L6-v2",
            lambda x: x.encode([a for a, _ in fresh]),
        ),
        (CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", lambda x: x.predict(fresh)),
    ):
        source, result = work / kind.__name__, work / f"{kind.__name__}.int8"
        if not source.exists():
            kind(name, backend="onnx", model_kwargs={"export": True}).save_pretrained(str(source))
        command = [sys.executable, "-m", "quantize_cli", source, "--data", work / "pairs.jsonl"]
        (printed,) = json.loads(subprocess.check_output([*command, "--json"]))["results"]
        exact, found = (answer(kind(str(x), backend="onnx")) for x in (source, result))
        sqnr_db = 10 * np.log10(np.square(exact).sum() / np.square(found - exact).sum())
        row = {"class": kind.__name__, "task": printed["agreement"]["task"], "dB": float(sqnr_db)}
        sys.stdout.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    main(*map(Path, sys.argv[1:]))
