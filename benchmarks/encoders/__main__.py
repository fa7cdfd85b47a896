"""Quantizes each encoder with no option but its data, and prints a line of JSON for each file."""

import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.encoders.jobs import JOBS
from benchmarks.jobs.job import session
from benchmarks.subjects import from_hub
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
from quantize_cli.runtime.timing import time_interleaved

TIMING_SECONDS = 8
TIMED_SAMPLES = 4


def measured(name: str, space: Workspace, sources: Path) -> Iterator[Record]:
    model, folder = from_hub(space, name), space.work / "encoders" / name
    folder.mkdir(parents=True, exist_ok=True)
    job = JOBS[name](model, space.data, sources, folder)
    files = {
        "float": model,
        "ours": folder / "ours.onnx",
        "onnxruntime dynamic": folder / "peer.onnx",
    }
    given = (word for path in job.data for word in ("--data", path))
    command = [*QUANTIZE, model, *given, "-o", files["ours"], "--report", folder / "report.json"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    (result,) = json.loads((folder / "report.json").read_text())["results"]
    printed = {f"printed {x}": result["agreement"][x] for x in ("task", "percent", "low", "high")}
    yield {"file": "ours", "seconds": result["seconds"], **printed}
    if not (peer := files["onnxruntime dynamic"]).exists():
        script = [sys.executable, "-m", "benchmarks.peers", "onnxruntime_dynamic"]
        subprocess.run(
            [*script, '{"transformer": true}', model, folder, peer], check=True, cwd=ROOT
        )
    runs = {title: partial(session(file).run, None) for title, file in files.items()}
    some = job.feeds[:: len(job.feeds) // TIMED_SAMPLES] if name != "siglip" else job.feeds[:1]
    calls = [lambda run=run: list(map(run, some)) for run in runs.values()]
    times, outputs = time_interleaved(calls, TIMING_SECONDS), {}
    for (title, file), own in zip(files.items(), times.T, strict=True):
        saved = folder / f"{file.stem} outputs"
        if title == "ours" or not saved.exists():
            answers = (dict(zip("abcd", runs[title](feed), strict=False)) for feed in job.feeds)
            write_feeds(saved, answers)
        outputs[title] = [list(answer.values()) for answer in FeedFolder(saved)]
        yield {
            "file": title,
            "smaller": model.stat().st_size / file.stat().st_size,
            "speedup": float(np.median(times[:, 0] / own)),
            "over the peer": float(np.median(times[:, -1] / own)),
            **job.figures(outputs[title], outputs["float"]),
        }


@click.command()
@click.argument("names", type=click.Choice(JOBS), nargs=-1, required=True)
@data_option
@sources_option
@work_option
def main(names: tuple[str, ...], data: Path, sources: Path, work: Path) -> None:
    for name in names:
        for row in measured(name, Workspace(data, work), sources):
            click.echo(json.dumps({"job": name} | row))


if __name__ == "__main__":
    main()
