"""Quantizes exported folders beside their peers, and prints one line of JSON for each."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from benchmarks.folders import scores
from benchmarks.hub_feeds import read_table, speech_files
from benchmarks.meter import measure
from benchmarks.workspace import QUANTIZE, Record, data_option, exports_option, work_option
from quantize_cli.runtime.processor import kernels_saturate

CALIBRATION_CLIPS, CALIBRATION_CHARACTERS, QUESTIONS = 40, 120_000, 200
ASKED = ("Translate to German: {}", "Summarize: {}", "Ask a question about this: {}")


@dataclass(frozen=True)
class Case:
    source: Path
    ours: Mapping[str, Sequence[object]]
    """By title: a float folder and its flags."""
    peers: Mapping[str, Path]
    score: Callable[[scores.Folders], Iterator[Record]]


def whisper(data: Path, exports: Path, work: Path) -> Case:
    source, files = exports / "whisper-tiny", speech_files(data)
    (work / "clips").mkdir(exist_ok=True)
    for clip in files[:CALIBRATION_CLIPS]:
        shutil.copyfile(clip, work / "clips" / clip.name)
    said = {row["file"]: row["text"] for row in read_table(data / "speech/transcripts.tsv")}
    clips = files[CALIBRATION_CLIPS:]
    return Case(
        source,
        {
            "ours": [source, "--data", work / "clips"],
            "ours-97": [source, "--data", work / "clips", "--min-agreement", 97],
        },
        {"onnxruntime dynamic": _dynamic(source, work)},
        partial(scores.whisper, clips=clips, said=[said[x.name] for x in clips]),
    )


def smollm2(data: Path, exports: Path, work: Path) -> Case:
    text = (data / "text/wikitext2_test_200k.txt").read_text("utf-8")
    (work / "articles.txt").write_text(text[-CALIBRATION_CHARACTERS:], "utf-8")
    flags = "--data", work / "articles.txt", "--weights"
    return Case(
        exports / "smollm2-optimum",
        {
            f"ours-{export}-{weights}": [exports / f"smollm2-{export}", *flags, weights]
            for export in ("genai", "optimum")
            for weights in ("int8", "int4")
        },
        {f"genai {kind}": exports / f"smollm2-genai-{kind}" for kind in ("int8", "k-quant")},
        partial(scores.language_models, text=text[:-CALIBRATION_CHARACTERS]),
    )


def t5(data: Path, exports: Path, work: Path) -> Case:
    source, rows = exports / "flan-t5-small", read_table(data / "text/sst2_dev.tsv")
    asked = [ASKED[n % len(ASKED)].format(row["sentence"]) for n, row in enumerate(rows)]
    (work / "questions.txt").write_text("\n".join(asked[QUESTIONS:]), "utf-8")
    return Case(
        source,
        {"ours": [source, "--data", work / "questions.txt"]},
        {"onnxruntime dynamic": _dynamic(source, work)},
        partial(scores.t5, questions=asked[:QUESTIONS]),
    )


def large(data: Path, exports: Path, work: Path) -> Case:
    """For its memory alone. Its weights are random, so a floor on its answers means nothing."""
    source, text = exports / "large-llama", data / "text/wikitext2_test_200k.txt"
    flags = "--data", text, "--min-agreement", 1, "--samples"
    runs = {f"ours-{count}-samples": [source, *flags, count] for count in (12, 120)}
    return Case(source, runs, {}, lambda folders: ({"file": title} for title in folders))


CASES = {case.__name__: case for case in (whisper, smollm2, t5, large)}


@click.command()
@click.argument("names", type=click.Choice(CASES), nargs=-1, required=True)
@data_option
@exports_option
@work_option
@click.option("--keep", is_flag=True, help="Score the folders that an earlier run wrote.")
def main(names: tuple[str, ...], data: Path, exports: Path, work: Path, keep: bool) -> None:
    for name in names:
        (own := work / "folders" / name).mkdir(parents=True, exist_ok=True)
        case = CASES[name](data, exports, own)
        for title, arguments in case.ours.items():
            if not (keep and (own / title).exists()):
                run = measure([*QUANTIZE, *arguments, "-o", own / title], own / f"{title}.log")
                click.echo(json.dumps({"job": name, "file": title} | run))
        written = {title: own / title for title in case.ours if (own / title).exists()}
        folders = {"float": case.source, **written, **case.peers}
        for row in case.score(folders):
            click.echo(json.dumps({"job": name, "MB": _megabytes(folders[row["file"]])} | row))


def _dynamic(source: Path, work: Path) -> Path:
    from onnxruntime.quantization import quantize_dynamic

    (folder := work / "dynamic").mkdir(exist_ok=True)
    for file in _run_files(source):
        if not (output := folder / file.name).exists():
            how = {"extra_options": {"EnableSubgraph": True}, "reduce_range": kernels_saturate()}
            quantize_dynamic(file, output, ["MatMul", "Gather"], True, **how)
    return folder


def _run_files(folder: Path) -> list[Path]:
    stems = "encoder_model", "decoder_model_merged", "model"
    return [file for stem in stems for file in folder.rglob(f"{stem}.onnx")]


def _megabytes(folder: Path) -> float:
    files = (x for file in _run_files(folder) for x in file.parent.glob(f"{file.name}*"))
    return sum(x.stat().st_size for x in files) / 1e6


if __name__ == "__main__":
    main()
