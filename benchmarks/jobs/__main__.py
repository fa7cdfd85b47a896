"""Measures whole jobs, and prints one line of JSON for each file."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.jobs import denoiser, detectors, fit, floors, retrieval, segmenters, transcribers
from benchmarks.jobs.job import Job, session
from benchmarks.peers import repair
from benchmarks.workspace import (
    QUANTIZE,
    ROOT,
    Record,
    Workspace,
    data_option,
    sources_option,
    work_option,
    write_feeds,
)
from quantize_cli.runtime.timing import time_interleaved

JOBS = {
    job.__name__: job
    for job in (
        *(
            detectors.yolox,
            detectors.yolox_qdq,
            detectors.detr,
            transcribers.ocr,
            transcribers.wav2vec2,
        ),
        *(retrieval.cranfield, denoiser.dtln),
        *(floors.resnet18, floors.distilbert, floors.distilgpt2, floors.sts),
        *(segmenters.people, segmenters.scenes, segmenters.seen_scenes),
    )
}
STATIC = "onnxruntime min/max", "onnxruntime_static", {"method": "MinMax"}
PEERS = {
    "yolox": [STATIC],
    "detr": [
        STATIC,
        ("onnxruntime dynamic", "onnxruntime_dynamic", {}),
        ("NNCF", "nncf_static", {}),
    ],
}
TIMING_SECONDS = 6
HOPELESS = 0.5  # A file this slow is no rival, and takes minutes to score.


@click.command()
@click.argument("names", type=click.Choice(JOBS), nargs=-1, required=True)
@data_option
@sources_option
@work_option
@click.option(
    "--floors", "variants", is_flag=True, help="Hold agreement against the labels' score."
)
@click.option("--also", type=click.Path(path_type=Path), multiple=True, help="Measure a file too.")
def main(
    names: tuple[str, ...],
    data: Path,
    sources: Path,
    work: Path,
    variants: bool,
    also: tuple[Path, ...],
) -> None:
    space = Workspace(data, work)
    for name in names:
        job, folder = JOBS[name](space, sources), work / "jobs" / name
        folder.mkdir(parents=True, exist_ok=True)
        rows = _variants(name, job, folder) if variants else _measured(name, job, folder, also)
        for row in rows:
            click.echo(json.dumps({"job": name} | row))


def _tool(*arguments: object) -> Record:
    command = [*QUANTIZE, *map(str, arguments), "--json", "--quiet"]
    (result,) = json.loads(subprocess.run(command, capture_output=True).stdout)["results"]
    if result["error"]:
        raise click.ClickException(result["error"])
    return dict(result)


def _printed(result: Record) -> Record:
    agreement, task = result["agreement"] or {}, result["task"] or {}
    figures = {"agreement": agreement.get("percent"), "sqnr_db": result["sqnr_db"]}
    if "KL divergence" in agreement.get("figures", ()):
        figures["KL"] = agreement["figures"]["KL divergence"]
    return figures | {
        key: task.get(key) for key in ("float_score", "quantized_score", "drop_percent")
    }


def _compared(job: Job, file: Path) -> Record:
    return _printed(_tool("compare", job.model, file, *job.flags, *job.evaluation))


def _measured(name: str, job: Job, folder: Path, also: tuple[Path, ...]) -> Iterator[Record]:
    ours, started = folder / "ours.onnx", time.perf_counter()
    result = _tool(job.model, "--data", job.data, *job.flags, *job.options, "-o", ours)
    seconds = time.perf_counter() - started
    share = {"in integers %": 100 * np.mean([x["integer_kernel"] for x in result["layers"]])}
    yield {"file": "ours", "seconds": seconds, "warnings": result["warnings"], **share}
    files = {
        "float": job.model,
        "ours": ours,
        **{str(x): x for x in also},
        **_peers(name, job, folder),
    }
    feed = job.feeds()[0]
    times = time_interleaved(
        [partial(session(x).run, None, feed) for x in files.values()], TIMING_SECONDS
    )
    for (title, file), own in zip(files.items(), times.T, strict=True):
        size = job.model.stat().st_size / file.stat().st_size
        row = {"file": title, "smaller": size, "speedup": float(np.median(times[:, 0] / own))}
        yield row | (job.score(file) if job.score and row["speedup"] > HOPELESS else {})
    yield {"file": "ours", "printed": _compared(job, ours)}


def _peers(name: str, job: Job, folder: Path) -> dict[str, Path]:
    def peer(*arguments: object) -> None:
        command = [sys.executable, "-m", "benchmarks.peers", *map(str, arguments)]
        subprocess.run(command, check=True, cwd=ROOT, capture_output=True)

    files = {}
    for title, function, settings in PEERS.get(name, ()):
        files[title], repaired = folder / f"{function}.onnx", folder / "repaired.onnx"
        if not files[title].exists():
            write_feeds(folder / "feeds", job.feeds())
            model = repaired if repair(job.model, repaired)["repaired"] else job.model
            options = json.dumps(settings | {"transformer": function == "nncf_static"})
            peer(function, options, model, folder / "feeds", files[title])
    return files


def _variants(name: str, job: Job, folder: Path) -> Iterator[Record]:
    files = _peers(name, job, folder) | {x.stem: x for x in folder.glob("ours.onnx")}
    for number, flags in enumerate(floors.VARIANTS.get(name, ())):
        files[flags] = folder / f"variant-{number}.onnx"
        _tool(job.model, "--data", job.data, *job.flags, *flags.split(), "-o", files[flags])
    rows, tallies = [], []
    for title, file in files.items():
        if job.tallies:
            tallies.append(job.tallies(file))
        found = fit.figures(tallies[-1]) if tallies else _compared(job, file)
        rows.append({"file": title} | found | (job.score(file) if job.score else {}))
        yield rows[-1]
    yield from fit.fitted(rows, tallies)
    if "mAP" in rows[0]:
        from scipy.stats import spearmanr

        yield {"spearman": spearmanr([[x["agreement"], x["mAP"]] for x in rows]).statistic}


if __name__ == "__main__":
    main()
