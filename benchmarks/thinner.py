"""Pruned files against our own unpruned one and the fastest peer's, as lines of JSON."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks import hub_feeds, runtimes, tasks
from benchmarks.encoders.jobs import JOBS
from benchmarks.subjects import SUBJECTS, from_hub
from benchmarks.trial import CORES, slug
from benchmarks.workspace import (
    QUANTIZE,
    ROOT,
    FeedFolder,
    Record,
    Workspace,
    data_option,
    sources_option,
    work_option,
    write_feeds,
)
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.timing import time_interleaved

TIMING_SECONDS, PHOTOS = 8, 400


class Bench(NamedTuple):
    flags: Sequence[object]
    """For the pruned and the unpruned run alike."""
    timed: Sequence[Feed]
    fresh: Sequence[Feed]
    observe: Callable[[Feed, Feed], Feed]
    figures: Callable[[Sequence[Feed], Sequence[Feed]], Record]


def _labelled(name: str, model: Path, data: Path, count: int, *flags: object) -> Bench:
    subject = SUBJECTS[name]
    feeds = subject.feeds(data, model.parent, (16, count))

    def figures(found: Sequence[Feed], exact: Sequence[Feed]) -> Record:
        same = np.mean(
            [
                np.array_equal(a[tasks.ANSWER], b[tasks.ANSWER])
                for a, b in zip(found, exact, strict=True)
            ]
        )
        score = tasks.judge(subject.task, found, exact, np.array(feeds.labels))["score"]
        return {"score": score} | ({"agreement": 100 * same} if subject.task is tasks.TOP_1 else {})

    timed, fresh = list(feeds.calibration)[:1], list(feeds.evaluation)
    return Bench(flags, timed, fresh, subject.task.observe, figures)


def sentiment(name: str, model: Path, data: Path, sources: Path, folder: Path) -> Bench:
    """Sentences of WikiText stand for text of another kind."""
    rows, file = hub_feeds.read_table(data / "text/sst2_train500.tsv"), folder / "sentences.txt"
    file.write_text("\n".join(row["sentence"] for row in rows), "utf-8")
    own = _labelled(name, model, data, 872, "--data", file, "--task", "classify")
    prose = (data / "text/wikitext2_test_200k.txt").read_text("utf-8").split(" . ")
    others, count = hub_feeds.encode(model.parent, prose[:400]), len(own.fresh)

    def figures(found: Sequence[Feed], exact: Sequence[Feed]) -> Record:
        other = tasks.judge(tasks.AGREEMENT, found[count:], exact[count:], np.zeros(0))["score"]
        return own.figures(found[:count], exact[:count]) | {"agreement on WikiText": other}

    return own._replace(fresh=[*own.fresh, *others], figures=figures)


def similarity(name: str, model: Path, data: Path, sources: Path, folder: Path) -> Bench:
    """Every third pair is scored, and the tool gets the others."""
    header, *lines = (data / "text/stsb_dev.tsv").read_text("utf-8").splitlines()
    given = [line for place, line in enumerate(lines) if place % 3]
    (file := folder / "pairs.tsv").write_text("\n".join([header, *given]), "utf-8")
    return _labelled(name, model, data, 500, "--data", file, "--task", "embed", "--max-drop", 1)


def pictures(name: str, model: Path, data: Path, sources: Path, folder: Path) -> Bench:
    (folder / "photos").mkdir(exist_ok=True)
    for row in hub_feeds.read_table(data / "photos/labels.csv")[:PHOTOS]:
        shutil.copyfile(data / "photos" / row["file"], folder / "photos" / row["file"])
    return _labelled(name, model, data, 600, "--data", folder / "photos", "--task", "classify")


def encoder(name: str, model: Path, data: Path, sources: Path, folder: Path) -> Bench:
    job = JOBS[name](model, data, sources, folder)

    def figures(*sides: Sequence[Feed]) -> Record:
        return job.figures(*([list(x.values()) for x in side] for side in sides))

    timed = job.feeds[:: len(job.feeds) // 4]
    return Bench(["--data", *job.data], timed, job.feeds, lambda outputs, _: outputs, figures)


AUTO = "--prune-width auto"
DYNAMIC = "onnxruntime dynamic", "onnxruntime_dynamic", {"transformer": True}
MINMAX = "onnxruntime min/max", "onnxruntime_static", {"transformer": False, "method": "MinMax"}
CASES = {
    "distilbert": (sentiment, ["--prune-width 0.5", AUTO], DYNAMIC),
    "vit": (pictures, [f"{AUTO} --prune-tokens auto"], DYNAMIC),
    "ner": (encoder, [AUTO], DYNAMIC),
    "reranker": (encoder, [AUTO], DYNAMIC),
    "minilm": (similarity, [AUTO], DYNAMIC),
    "resnet50": (pictures, [AUTO], MINMAX),
}


def measured(name: str, space: Workspace, sources: Path, keep: bool) -> Iterator[Record]:
    model, folder = from_hub(space, name), space.work / "thinner" / name
    folder.mkdir(parents=True, exist_ok=True)
    make, prunings, (peer, function, settings) = CASES[name]
    bench, files, printed = make(name, model, space.data, sources, folder), {"float": model}, {}
    for title in ("unpruned", *prunings):
        files[title], report = (folder / f"{slug(title)}.{x}" for x in ("onnx", "json"))
        flags = [*bench.flags, *title.split()[title == "unpruned" :], "--report", report, "-v"]
        if not (keep and files[title].exists()):
            command = [*QUANTIZE, model, *flags, "-o", files[title]]
            subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)
        (result,) = json.loads(report.read_text())["results"]
        printed[title] = {"seconds": result["seconds"]}
    if not files.setdefault(peer, folder / "peer.onnx").exists():
        write_feeds(folder / "feeds", bench.fresh[:32])
        script = [sys.executable, "-m", "benchmarks.peers", function, json.dumps(settings)]
        subprocess.run([*script, model, folder / "feeds", files[peer]], check=True, cwd=ROOT)
    runs = {title: runtimes.load(file, "cpu", CORES) for title, file in files.items()}
    calls = [partial(lambda run: list(map(run, bench.timed)), run) for run in runs.values()]
    times, seen = time_interleaved(calls, TIMING_SECONDS), {}
    for (title, file), own in zip(files.items(), times.T, strict=True):
        saved = folder / f"{file.stem} outputs"
        if not saved.exists() or saved.stat().st_mtime < file.stat().st_mtime:
            write_feeds(saved, (bench.observe(runs[title](x), x) for x in bench.fresh))
        seen[title] = list(FeedFolder(saved))
        ratios = np.median(times / own[:, None], axis=0)
        speeds = {"speedup": ratios[0], "over unpruned": ratios[1], "over the peer": ratios[-1]}
        figures = bench.figures(seen[title], seen["float"]) | printed.get(title, {})
        yield {"file": title, "MB": file.stat().st_size / 1e6} | speeds | figures


@click.command()
@click.argument("names", type=click.Choice(CASES), nargs=-1, required=True)
@data_option
@sources_option
@work_option
@click.option("--keep", is_flag=True, help="Measure the files that an earlier run wrote.")
def main(names: tuple[str, ...], data: Path, sources: Path, work: Path, keep: bool) -> None:
    for name in names:
        for row in measured(name, Workspace(data, work), sources, keep):
            click.echo(json.dumps({"job": name} | row))


if __name__ == "__main__":
    main()
