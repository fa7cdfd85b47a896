"""Fixtures for tests of the whole tool: a tiny model, its samples, and two ways to run."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import quantize_cli.runtime  # noqa: F401 - turns telemetry off before any test imports onnxruntime

CLASSIFIER = """
<ir_version: 8, opset_import: ["" : 17], metadata_props: ["licence": "CC0"]>
classifier (float[N, 64] x) => (float[N, 10] logits) {
    [hidden] h = Gemm(x, w1, b1)
    [relu] r = Relu(h)
    [head] logits = Gemm(r, w2, b2)
}
"""


@pytest.fixture(autouse=True)
def shortest_timings(monkeypatch):
    """No test asserts a measured speed, so none needs a narrow interval, or may turn on it."""
    monkeypatch.setattr("quantize_cli.verify.check._TIMING_SECONDS", 0)
    monkeypatch.setattr("quantize_cli.stages.verify._LEAST_LOSS_MS", float("inf"))
    monkeypatch.setattr("quantize_cli.runtime.timing._TURN_SECONDS", 1e-6)
    monkeypatch.setattr("quantize_cli.runtime.timing._BUSY_TURN_SECONDS", 1e-6)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """Checkpoints stay out of the user's home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def same_draws(request):
    """What a module's generator gives a test must not depend on the tests that ran before it."""
    if random := getattr(request.module, "RNG", None):
        random.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture
def tiny_proto():
    """A two-layer classifier whose nodes are named hidden, relu and head."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(CLASSIFIER)
    for name, shape in {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}.items():
        weights = rng.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


@pytest.fixture
def tiny_samples():
    return np.random.default_rng(1).normal(size=(48, 64)).astype(np.float32)


@pytest.fixture
def project(tmp_path, monkeypatch, tiny_proto, tiny_samples):
    """The working folder, holding model.onnx and samples.npy."""
    folder = tmp_path / "project"
    folder.mkdir()
    onnx.save(tiny_proto, folder / "model.onnx")
    np.save(folder / "samples.npy", tiny_samples)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def scratch(tmp_path):
    """The TMPDIR of the processes that `start_quantize` starts."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    return folder


@pytest.fixture
def start_quantize(scratch):
    """Starts the command in a process of its own; keywords go to Popen."""
    started = []

    def start(*args, env=(), **popen):
        inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "TERM")}
        own = {"TMPDIR": str(scratch), "PYTHONPATH": str(Path(__file__).parents[1])}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "quantize_cli", *map(str, args)]
        started.append(
            subprocess.Popen(command, env=inherited | own | dict(env), **streams | popen)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_quantize(start_quantize):
    """Runs the command to its end in a process of its own."""

    def run(*args, **popen):
        process = start_quantize(*args, **popen)
        stdout, stderr = process.communicate(timeout=300)
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    return run


@pytest.fixture
def cli(capfd):
    """Runs the command in this process, which spares the seconds that its imports take."""
    from quantize_cli.cli import run

    def run_here(*args):
        capfd.readouterr()
        code = run([str(arg) for arg in args])
        return subprocess.CompletedProcess(args, code, *capfd.readouterr())

    return run_here
