"""Quantizes chat and vision-language models beside genai's k-quant, and prints JSON lines."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.chat import scores, webgpu
from benchmarks.chat.texts import texts_by_kind
from benchmarks.folders.scores import Folders
from benchmarks.meter import measure
from benchmarks.workspace import QUANTIZE, Record, data_option, exports_option, work_option

CALIBRATION_PHOTOS, FRESH_PHOTOS, HOUR = 200, 12, 3600


class Case(NamedTuple):
    arguments: Sequence[object]
    beside: Mapping[str, Path]
    """The float folder first, and then the peers'."""
    score: Callable[[Folders], Iterator[Record]]


def _chat(model: object, export: str, data: Path, exports: Path, **tokens: int) -> Case:
    beside = {"float": exports / export, "genai k-quant": exports / f"{export}-k-quant"}
    texts = texts_by_kind(data, exports / "udhr")
    return Case(
        [model, "--weights", "int4"], beside, partial(scores.chat_models, texts=texts, **tokens)
    )


def named(data: Path, exports: Path, work: Path) -> Case:
    return _chat(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "smollm2-genai",
        data,
        exports,
        at_once=352,
        cached=32,
    )


def large(data: Path, exports: Path, work: Path) -> Case:
    return _chat(
        exports / "smollm2-1.7b-genai", "smollm2-1.7b-genai", data, exports, at_once=156, cached=4
    )


def wide(data: Path, exports: Path, work: Path) -> Case:
    """Two layers of an 8B model's width, for their time and memory. Their weights are random."""
    return Case(
        [exports / "wide-llama", "--weights", "int4", "--samples", 48], {}, lambda _: iter(())
    )


def smolvlm(data: Path, exports: Path, work: Path) -> Case:
    photos = sorted((data / "photos").glob("*.jpg"))
    (work / "photos").mkdir(exist_ok=True)
    for photo in photos[:CALIBRATION_PHOTOS]:
        shutil.copyfile(photo, work / "photos" / photo.name)
    source, score = exports / "smolvlm", partial(scores.smolvlm, photos=photos[-FRESH_PHOTOS:])
    return Case([source, "--data", work / "photos"], {"float": source}, score)


CASES = {case.__name__: case for case in (named, large, wide, smolvlm)}


@click.command()
@click.argument("names", type=click.Choice([*CASES, *webgpu.CASES]), nargs=-1, required=True)
@data_option
@exports_option
@work_option
@click.option("--keep", is_flag=True, help="Score the folders that an earlier run wrote.")
def main(names: tuple[str, ...], data: Path, exports: Path, work: Path, keep: bool) -> None:
    for name in names:
        (own := work / "chat" / name).mkdir(parents=True, exist_ok=True)
        rows = (
            webgpu.CASES[name](data, exports, own)
            if name in webgpu.CASES
            else _rows(CASES[name](data, exports, own), own, keep)
        )
        for row in rows:
            click.echo(json.dumps({"job": name} | row))


def _rows(case: Case, work: Path, keep: bool) -> Iterator[Record]:
    if not (keep and (work / "ours").exists()):
        command = [*QUANTIZE, *case.arguments, "-v", "-o", work / "ours"]
        yield {"file": "ours"} | measure(command, work / "ours.log", HOUR)
    folders = {**case.beside, "ours": work / "ours"}
    for row in case.score({title: x for title, x in folders.items() if x.exists()}):
        yield row | {
            "MB": sum(x.stat().st_size for x in folders[row["file"]].rglob("*.onnx*")) / 1e6
        }


if __name__ == "__main__":
    main()
