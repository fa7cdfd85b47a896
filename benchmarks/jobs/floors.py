"""Variants of a model, from mild to ruinous, which show what an agreement is worth."""

import csv
from pathlib import Path

from benchmarks.hub_feeds import read_table
from benchmarks.jobs.job import Job
from benchmarks.subjects import from_hub
from benchmarks.workspace import Workspace

PHOTOGRAPHS = 500
QUICK = "--effort fast --samples 32"


def simulated(*bits: int) -> list[str]:
    return [f"{QUICK} --method mse --simulate-bits {n}" for n in bits]


VARIANTS = {
    "yolox": [f"{QUICK} --method minmax", f"{QUICK} --method mse", *simulated(7, 9, 10, 11, 12)],
    "resnet18": simulated(6, 7, 8),
    "distilbert": simulated(5, 6, 7),
    "ocr": [QUICK, *simulated(7)],
    "distilgpt2": [QUICK, *simulated(9, 10)],
    "sts": simulated(5, 6, 7),
}


def resnet18(space: Workspace, sources: Path) -> Job:
    folder, rows = space.work / "jobs/photos", read_table(space.data / "photos/labels.csv")
    for part, chosen in (("calibration", rows[:128]), ("evaluation", rows[-PHOTOGRAPHS:])):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for row in chosen:
            (folder / part / row["file"]).write_bytes(
                (space.data / "photos" / row["file"]).read_bytes()
            )
    evaluation = [
        "--eval-data",
        folder / "evaluation",
        "--labels",
        space.data / "photos/labels.csv",
    ]
    return Job(
        from_hub(space, "resnet18"), ["--task", "classify"], folder / "calibration", evaluation
    )


def distilbert(space: Workspace, sources: Path) -> Job:
    train, dev = (space.data / f"text/sst2_{part}.tsv" for part in ("train500", "dev"))
    return Job(from_hub(space, "distilbert"), ["--task", "classify"], train, ["--eval-data", dev])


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
