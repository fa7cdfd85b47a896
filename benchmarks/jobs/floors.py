"""Variants of a model, from mild to ruinous, which show what an agreement is worth."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.hub_feeds import IMAGENET, nchw, read_table
from benchmarks.jobs.fit import tallier
from benchmarks.jobs.job import Job
from benchmarks.subjects import from_hub
from benchmarks.workspace import Workspace
from quantize_cli.numerics.tensors import Array, Feed

CALIBRATION_PHOTOGRAPHS = 128
QUICK = "--effort fast --samples 32"


def simulated(*bits: int) -> list[str]:
    return [f"{QUICK} --method mse --simulate-bits {n}" for n in bits]


def refined(*bits: int) -> list[str]:
    return [f"--samples 64 --simulate-bits {n}" for n in bits]


MINMAX = f"{QUICK} --method minmax"
MASKS = [MINMAX, *simulated(6, 7, 8), *refined(5, 6, 7, 8)]
VARIANTS = {
    "yolox": [
        MINMAX,
        f"{QUICK} --method mse",
        *simulated(7, 9, 10, 11, 12, 13, 14),
        *refined(11, 12),
    ],
    "detr": ["--mode weights --effort fast --samples 8", "--min-agreement 70"],
    "resnet18": [MINMAX, *simulated(7, 8), *refined(6, 7)],
    "distilbert": [*simulated(5, 6, 7), *refined(5)],
    "ocr": [QUICK, *simulated(7)],
    "distilgpt2": [
        *(QUICK, *simulated(9, 10)),
        *("--effort balanced", "--weights int4", "--simulate-bits 10", "--simulate-bits 11"),
    ],
    "sts": simulated(5, 6, 7),
    **dict.fromkeys(("people", "scenes", "seen_scenes"), MASKS),
}


def resnet18(space: Workspace, sources: Path) -> Job:
    model, photos = from_hub(space, "resnet18"), space.data / "photos"
    folder, rows = space.work / "jobs/photos", read_table(photos / "labels.csv")
    first, rest = rows[:CALIBRATION_PHOTOGRAPHS], rows[CALIBRATION_PHOTOGRAPHS:]
    for part, chosen in (("calibration", first), ("evaluation", rest)):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for row in chosen:
            (folder / part / row["file"]).write_bytes((photos / row["file"]).read_bytes())

    def feed(name: str) -> Feed:
        image = Image.open(photos / name).convert("RGB").resize((235, 235)).crop((5, 5, 229, 229))
        return {"pixel_values": nchw(image, *(255 * np.array(IMAGENET)))}

    evaluation = ["--eval-data", folder / "evaluation", "--labels", photos / "labels.csv"]
    tallies = tallier(model, [feed(row["file"]) for row in rest], _labels(rest))
    return Job(model, ["--task", "classify"], folder / "calibration", evaluation, tallies=tallies)


def distilbert(space: Workspace, sources: Path) -> Job:
    train, dev = (space.data / f"text/sst2_{part}.tsv" for part in ("train500", "dev"))
    model, rows = from_hub(space, "distilbert"), read_table(dev)
    tokenizer = Tokenizer.from_file(str(model.parent / "tokenizer.json"))
    ids = (np.array([tokenizer.encode(row["sentence"]).ids]) for row in rows)
    feeds = [{"input_ids": x, "attention_mask": np.ones_like(x)} for x in ids]
    tallies = tallier(model, feeds, _labels(rows))
    return Job(model, ["--task", "classify"], train, ["--eval-data", dev], tallies=tallies)


def _labels(rows: list[dict[str, str]]) -> list[Array]:
    return [np.array(int(row["label"])) for row in rows]


def distilgpt2(space: Workspace, sources: Path) -> Job:
    text, folder = (
        (space.data / "text/wikitext2_test_200k.txt").read_text("utf-8"),
        space.work / "jobs",
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "start.txt").write_text(text[:20_000], "utf-8")
    (folder / "end.txt").write_text(text[-14_000:], "utf-8")
    evaluation = ["--eval-data", folder / "end.txt"]
    return Job(from_hub(space, "distilgpt2"), ["--task", "lm"], folder / "start.txt", evaluation)


def sts(space: Workspace, sources: Path) -> Job:
    rows, pairs = read_table(space.data / "text/stsb_dev.tsv"), space.work / "jobs/pairs.csv"
    pairs.parent.mkdir(parents=True, exist_ok=True)
    with pairs.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows[::3])
    train = space.data / "text/sst2_train500.tsv"
    return Job(from_hub(space, "minilm"), ["--task", "embed"], train, ["--eval-data", pairs])
