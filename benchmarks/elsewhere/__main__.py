"""Runs each target's files on its real runtime, and prints one line of JSON for each."""

import json
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks import elsewhere
from benchmarks.hub_feeds import read_table
from benchmarks.jobs import detectors
from benchmarks.jobs.job import session
from benchmarks.meter import measure
from benchmarks.subjects import prepare
from benchmarks.suites import HEADLINE
from benchmarks.tasks import sqnr_db
from benchmarks.trial import slug
from benchmarks.workspace import (
    QUANTIZE,
    FeedFolder,
    Record,
    Workspace,
    data_option,
    noting_failure,
    read_record,
    sources_option,
    work_option,
    write_feeds,
)
from quantize_cli.numerics.tensors import Feed
from quantize_cli.recipe.variants import VARIANTS

CALIBRATED, CHECKED = 16, 2  # The simulator and the emulator take seconds for each sample.
ROUNDS = 31
THREE = ("resnet18", "minilm", "yolox")
IN_OPENVINO = ("--mode weights", "--weights float16", "--activations float16")
TRIED = {
    "qnn": [(model, "--target qnn") for model in THREE],
    "arm": [
        *((model, "--target arm") for model in THREE),
        *((model, "--target arm --activations float16") for model in ("minilm", "yolox")),
    ],
    "openvino": [
        *((model, f"--target openvino {x}") for model in THREE for x in ("", *IN_OPENVINO)),
        *(("minilm", f"--target openvino --weights int4 --block-size {n}") for n in (64, 256)),
    ],
    "web": [(model, "--target web") for model in THREE],
    "reference": [(model, "--target cuda --activations float16") for model in HEADLINE],
}


def on_runtime(space: Workspace, sources: Path, runtime: str, name: str, flags: str) -> Record:
    if name == "yolox":
        job = detectors.yolox(space, sources)
        model, feeds, flags = job.model, job.feeds(), f"{flags} --decode yolox"
    else:
        subject = prepare(space, name)
        model, feeds = subject.model, FeedFolder(subject.folder / "calibration")
    own, checked = space.work / "elsewhere" / slug(f"{name} {flags}"), feeds[-CHECKED:]
    write_feeds(own / "data", feeds[:CALIBRATED])
    write_feeds(own / "checked", checked)
    places = "--data", own / "data", "--eval-data", own / "checked", "--report", own / "r.json"
    run = measure([*QUANTIZE, model, *places, "-o", own / "m.onnx", *flags.split()], own / "log")
    if "error" in run:
        return run
    (result,) = read_record(own / "r.json")["results"]
    found = getattr(elsewhere, runtime)(own / "m.onnx", checked)
    return {
        "printed dB": result["outputs"][0]["pooled_sqnr_db"],
        "measured dB": _closeness(model, found, checked),
        "smaller": model.stat().st_size / (own / "m.onnx").stat().st_size,
    }


def variants(space: Workspace) -> Iterator[Record]:
    """One run against four, and then our 8 bits against the published ones in Chromium."""
    own, wanted = (
        space.work / "elsewhere/variants",
        ["*.json", "onnx/model.onnx", "*_quantized.onnx"],
    )
    source = own / "minilm"
    snapshot_download("Xenova/all-MiniLM-L6-v2", local_dir=source, allow_patterns=wanted)
    rows = read_table(space.data / "text/sst2_train500.tsv")
    (own / "texts.txt").write_text("\n".join(row["sentence"] for row in rows), "utf-8")

    def seconds(names: str) -> float:
        flags = "--data", own / "texts.txt", "--variants", names, "-o", own / names
        return float(measure([*QUANTIZE, source, *flags], own / f"{names}.log")["seconds"])

    together, apart = seconds(",".join(VARIANTS)), sum(map(seconds, VARIANTS))
    yield {"one run s": together, "four runs s": apart, "ratio": together / apart}
    feeds = FeedFolder(prepare(space, "minilm").folder / "calibration")[:8]
    files = [folder / "onnx/model_quantized.onnx" for folder in (source, own / ",".join(VARIANTS))]
    published, ours = elsewhere.browser.run(files, feeds, ROUNDS)
    yield {
        "ours dB": _closeness(source / "onnx/model.onnx", ours.outputs, feeds),
        "published dB": _closeness(source / "onnx/model.onnx", published.outputs, feeds),
        "times as fast": statistics.median(np.divide(published.milliseconds, ours.milliseconds)),
    }


def _closeness(model: Path, found: elsewhere.Outputs, feeds: Sequence[Feed]) -> float:
    """Of the first output, without its padded tokens."""

    def joined(answers: elsewhere.Outputs) -> np.ndarray:
        masks = (feed.get("attention_mask", np.zeros(0)) == 1 for feed in feeds)
        pairs = zip((outputs[0] for outputs in answers), masks, strict=True)
        return np.concatenate(
            [y[m] if y.shape[:2] == m.shape else y for y, m in pairs], None, dtype=float
        )

    return sqnr_db(joined(list(map(partial(session(model).run, None), feeds))), joined(found))


@click.command()
@click.argument("names", type=click.Choice([*TRIED, "variants"]), nargs=-1, required=True)
@data_option
@sources_option
@work_option
@click.option("--model", "only", multiple=True, help="Leave the other models out.")
def main(
    names: tuple[str, ...], data: Path, sources: Path, work: Path, only: tuple[str, ...]
) -> None:
    space = Workspace(data, work)
    for runtime in names:
        for row in variants(space) if runtime == "variants" else ():
            click.echo(json.dumps(row))
        for name, flags in TRIED.get(runtime, ()):
            if name in only or not only:
                row = noting_failure(partial(on_runtime, space, sources, runtime, name, flags))()
                click.echo(json.dumps({"runtime": runtime, "model": name, "flags": flags} | row))


if __name__ == "__main__":
    main()
