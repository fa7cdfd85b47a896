"""How often a gate passes a model that misses it by a hair, and one that is well clear of it."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import onnx
import onnx.parser

import quantize_cli
from benchmarks.workspace import Record
from quantize_cli.numerics.tensors import Array
from quantize_cli.runtime.session import Machine, Session
from quantize_cli.verdict.requirement import Requirement
from quantize_cli.verify.gates import judged

KINDS = ("gaussian", "heavy-tailed", "clustered")
WIDTH, FRAMES, SAMPLES, TRUTH, MODELS = 64, 4, 1000, 400_000, 4
HAIR = 0.99  # Of the true error, which the gate then allows.


def rows(kind: str, count: int, seed: int) -> Array:
    """Heavy-tailed rows have log-normal sizes. Clustered ones are near copies, in fours."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, WIDTH))
    if kind == "clustered":
        x = x[: -(-count // FRAMES)].repeat(FRAMES, axis=0)[:count]
        x += 0.01 * random.standard_normal(x.shape)
    sizes = np.exp(0.7 * random.standard_normal((count, 1)) * (kind == "heavy-tailed"))
    return np.asarray(x * sizes, np.float32)


def write_classifier(path: Path, seed: int, width: int = WIDTH) -> None:
    random = np.random.default_rng(seed)
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[n, {WIDTH}] x) => (float[n, 10] y) '
        "{ a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w) }"
    )
    for name, shape in {"u": (WIDTH, width), "v": (width, width), "w": (width, 10)}.items():
        values = random.normal(0, (2 / shape[0]) ** 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)


def _answers(model: Path, x: Array) -> Array:
    return Session(model, Machine()).run({"x": x})["y"]


def _labels(exact: Array, seed: int) -> Array:
    """The float model's classes, but for a tenth that are drawn by chance."""
    random = np.random.default_rng(seed)
    wrong = random.random(len(exact)) < 0.1
    return np.where(wrong, random.integers(10, size=len(exact)), exact.argmax(axis=1))


def _true_errors(source: Path, other: Path, kind: str) -> tuple[float, float, float]:
    """Noise over signal, and the disagreement and the drop in percent."""
    exact, found = (_answers(model, rows(kind, TRUTH, 10**6)) for model in (source, other))
    right = [np.mean(y.argmax(axis=1) == _labels(exact, 0)) for y in (exact, found)]
    noise = np.square(found - exact, dtype=float).sum() / np.square(exact, dtype=float).sum()
    changed = np.mean(exact.argmax(axis=1) != found.argmax(axis=1))
    return float(noise), 100 * float(changed), 100 * float(1 - right[1] / right[0])


def accuracy_gates(folder: Path, kind: str, seeds: int, models: int = MODELS) -> Iterator[Record]:
    passes, pairs = Counter[tuple[str, str]](), []
    for number in range(models):
        write_classifier(source := folder / f"{kind}-{number}.onnx", number)
        result = quantize_cli.quantize(source, rows(kind, 256, 10**5 + number), threads=1)
        other = Path(str(result.output))
        pairs.append((source, other, _true_errors(source, other, kind)))
    for seed in range(seeds):
        (source, other, (noise, changed, drop)), x = pairs[seed % models], rows(kind, SAMPLES, seed)
        np.save(labels := folder / "labels.npy", _labels(_answers(source, x), seed))
        for case, share in ("false passes %", HAIR), ("passes with room %", 3):
            # With no labels, the check starts on a quarter of the samples and reads on.
            sampled = {
                "min_sqnr": -10 * np.log10(share * noise),
                "min_agreement": 100 - share * changed,
            }
            for gates in (sampled, {"max_drop": share * drop, "labels": labels}):
                found = quantize_cli.compare(source, other, x, task="classify", threads=1, **gates)
                passes.update((gate.name, case) for gate in found.gates if gate.passed)
    for gate in ("min-sqnr", "min-agreement", "max-drop"):
        shares = {
            x: 100 * passes[gate, x] / seeds for x in ("false passes %", "passes with room %")
        }
        yield {"model": kind, "flags": f"--{gate}", **shares}


def speed_gate(folder: Path, seeds: int) -> Record:
    """The truth is the median of all the timings, and room is a fifth of it."""
    write_classifier(source := folder / "wide.onnx", 0, 1024)
    x = rows("gaussian", 64, 0)
    other = Path(str(quantize_cli.quantize(source, x, effort="fast").output))
    results = [quantize_cli.compare(source, other, [{"x": x}], min_speedup=1) for _ in range(seeds)]
    truth = float(np.median([y.speed.speedup for y in results if y.speed]))
    limits = (Requirement("min-speedup", truth / share) for share in (HAIR, 1.25))
    shares = (100 * np.mean([judged(y, limit).passed for y in results]) for limit in limits)
    named = dict(zip(("false passes %", "passes with room %"), map(float, shares), strict=True))
    return {"model": "idle machine", "flags": "--min-speedup", **named}


@click.command()
@click.argument("kinds", type=click.Choice((*KINDS, "speed")), nargs=-1, required=True)
@click.option("--seeds", default=100)
def main(kinds: tuple[str, ...], seeds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for kind in kinds:
            folder = Path(scratch)
            found = (
                [speed_gate(folder, seeds)]
                if kind == "speed"
                else accuracy_gates(folder, kind, seeds)
            )
            for row in found:
                click.echo(json.dumps(row))


if __name__ == "__main__":
    main()
