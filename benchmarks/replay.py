"""Shows that two commits write the same graphs. Run `python -m benchmarks.replay --help`.

Each commit quantizes the same saved models and samples through its public API, in a process of its
own. The written files are compared byte for byte, without their `quantize.*` record.
"""

import hashlib
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click
import onnx

from benchmarks.subjects import SUBJECTS, from_data
from benchmarks.workspace import ROOT, Record, Workspace, read_record, write_feeds, write_record
from tests.models import more_traps, traps

WORKING_TREE = "."
REAL_MODELS = [*(n for n, s in SUBJECTS.items() if s.source is from_data), "resnet18", "minilm"]
REAL_SAMPLES = 24

_FORMATS = {
    "int8": {},
    "int16": {"activations": "int16"},
    "dynamic": {"mode": "dynamic"},
    "weights": {"mode": "weights"},
    "int4": {"weights": "int4"},
}
_RUNS_ON = {
    **dict.fromkeys(("cpu", "vnni", "arm"), tuple(_FORMATS)),
    "openvino": ("int8", "weights", "int4"),
    "tensorrt": ("int8", "weights"),
    "qnn": ("int8", "int16"),
}
SETTINGS: list[Record] = [
    {"target": target, "effort": effort, **_FORMATS[name]}
    for target, names in _RUNS_ON.items()
    for name in names
    for effort in ("fast", "balanced", "max")
] + [
    {"min_sqnr": 42},
    {"min_sqnr": 42, "method": "mse"},
    {"per_tensor": True},
    {"simulate_bits": 6},
    {"method": "percentile", "mode": "dynamic"},
    {"method": "kl-paddle", "effort": "max"},
    {"method": "average", "exclude_op": "Add"},
]
_STRIDE = 17
"""Shares no factor with the number of settings, so each model gets a mix and each is reached."""

_CHILD = """
import json, sys, quantize_cli
for line in sys.stdin:
    model, data, output, options = json.loads(line)
    try:
        print(quantize_cli.quantize(model, data, output=output, **options).status, flush=True)
    except quantize_cli.QuantizeError as error:
        print(type(error).__name__, flush=True)
"""


@click.command()
@click.argument("old")
@click.argument("new", default=WORKING_TREE)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--work", type=click.Path(path_type=Path), default=ROOT / "benchmarks/work")
@click.option("--only", default="*", help="A pattern for the names of the models.")
def main(old: str, new: str, data: Path, work: Path, only: str) -> None:
    """Compare the graphs of commit OLD with those of NEW, by default the working tree."""
    space = Workspace(data.resolve(), work.resolve())
    runs = [run for run in _runs() if fnmatchcase(run[0], only)]
    for name in dict.fromkeys(name for name, _ in runs):
        _save_inputs(space, name)
    before, after = (_outcomes(space, commit, runs) for commit in (old, new))
    changed = [key for key in before if before[key] != after[key]]
    for key in changed:
        click.echo(f"{key}: {before[key]} -> {after[key]}")
    graphs = sum(outcome.startswith("graph") for outcome in after.values())
    click.echo(f"{len(runs)} runs, {graphs} of which wrote a graph: {len(changed)} differ.")
    sys.exit(1 if changed else 0)


def _runs() -> Iterator[tuple[str, Record]]:
    """Each model by default, with `--method kl`, and with the next few of the other settings."""
    turns = itertools.count(step=_STRIDE)
    for name in (*traps.CASES, *more_traps.CASES, *REAL_MODELS):
        count = 4 if name in REAL_MODELS else 2
        others = (SETTINGS[next(turns) % len(SETTINGS)] for _ in range(count))
        yield from ((name, options) for options in ({}, {"method": "kl"}, *others))
    yield "minilm", {"prune_tokens": 0.7}


def _save_inputs(space: Workspace, name: str) -> None:
    folder = space.work / "replay/inputs" / name
    if (folder / "model.onnx").exists():
        return
    if name in REAL_MODELS:
        path = SUBJECTS[name].source(space, name)
        feeds = SUBJECTS[name].feeds(space.data, path.parent, (REAL_SAMPLES, 8)).calibration
        content = path.read_bytes()
    else:
        model, feeds = (traps.CASES | more_traps.CASES)[name]()
        content = model.SerializeToString()
    write_feeds(folder / "samples", feeds)
    (folder / "model.onnx").write_bytes(content)


def _outcomes(space: Workspace, commit: str, runs: list[tuple[str, Record]]) -> dict[str, str]:
    """A hash of each run's graph, or why there is none. Those of a commit are kept on disk."""
    folder, is_commit = space.work / "replay", commit != WORKING_TREE
    source = _checked_out(commit, folder) if is_commit else ROOT
    known = read_record(source / "outcomes.json") if is_commit else {}
    keys = [f"{name} {json.dumps(options)}" for name, options in runs]
    output = folder / f"{os.getpid()}.onnx"
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # With `-c`, the working folder comes first on the path, so its package is the one imported.
    with subprocess.Popen([sys.executable, "-c", _CHILD], cwd=source, **pipes) as child:
        for key, (name, options) in zip(keys, runs, strict=True):
            if key in known:
                continue
            paths = folder / "inputs" / name / "model.onnx", folder / "inputs" / name / "samples"
            print(json.dumps([*map(str, (*paths, output)), options]), file=child.stdin, flush=True)
            if not (status := child.stdout.readline().strip()):
                raise click.ClickException(f"{commit} crashed on {key}.")
            known[key] = f"graph {graph_digest(output)}" if status == "ok" else status
            output.unlink(missing_ok=True)
            if is_commit:
                write_record(source / "outcomes.json", known)
    return {key: known[key] for key in keys}


def _checked_out(commit: str, folder: Path) -> Path:
    def git(*args: str) -> bytes:
        return subprocess.run(["git", *args], cwd=ROOT, check=True, capture_output=True).stdout

    source = folder / git("rev-parse", commit).decode().strip()
    if not source.exists():
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit, "quantize_cli"))) as archive:
            archive.extractall(source)
    return source


def graph_digest(path: Path) -> str:
    model = onnx.load(path, load_external_data=False)
    for entry in [x for x in model.metadata_props if x.key.startswith("quantize.")]:
        model.metadata_props.remove(entry)
    return hashlib.sha256(model.SerializeToString()).hexdigest()[:16]


if __name__ == "__main__":
    main()
