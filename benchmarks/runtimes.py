"""Runs, times and looks inside any tool's output."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime as ort

from quantize_cli.numerics.tensors import Feed

Runtime = Literal["cpu", "exact", "openvino"]
"""With "exact", onnxruntime computes Q/DQ as written, in float, so nothing can saturate."""
Run = Callable[[Feed], Feed]

BURST_S = 0.03
MIN_ROUNDS = 11


def load(model: Path, runtime: Runtime, threads: int) -> Run:
    if runtime == "openvino":
        compiled = _compile(model, threads)
        return lambda feed: {port.any_name: array for port, array in compiled(feed).items()}
    options = _options(threads)
    if runtime == "exact":
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    shapes = {item.name: item.shape for item in session.get_inputs()}

    def run(feed: Feed) -> Feed:
        padded = {name: _pad(array, shapes[name]) for name, array in feed.items()}
        return dict(zip(names, session.run(names, padded), strict=True))

    return run


def _pad(array: Any, shape: list[Any]) -> Any:
    """Short sentences must be padded for a model whose length was pinned."""
    if array.ndim == 2 and isinstance(shape[1], int) and shape[1] > array.shape[1]:
        return np.pad(array, [(0, 0), (0, shape[1] - array.shape[1])])
    return array


def _options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Otherwise the idle session's threads would spin on the cores of the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _compile(model: Path, threads: int) -> Any:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(model, "CPU", settings)


def interleave(
    baseline: Callable[[], object], other: Callable[[], object], seconds: float
) -> dict[str, float]:
    """Times the two in alternating bursts, so that a change in the machine's load hits both."""
    for call in (baseline, other, baseline, other):
        call()
    repeats = max(1, round(BURST_S / _time(baseline, 1)))
    rounds: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append((_time(baseline, repeats), _time(other, repeats)))
    low, median, high = statistics.quantiles([first / second for first, second in rounds])
    milliseconds = 1000 * statistics.median(second for _, second in rounds)
    return {"speedup": median, "spread": (high - low) / 2, "ms": milliseconds}


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def integer_layers(model: Path, runtime: Runtime) -> str:
    """How many layers of the runtime's own graph compute in 8 bits."""
    found = _openvino_layers(model) if runtime == "openvino" else _convolutions(model)
    return f"{sum(found)} of {len(found)}"


def _convolutions(model: Path) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        options = _options(1)
        options.optimized_model_filepath = f"{folder}/optimized.onnx"
        ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        kernels = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    return [kernel in ("QLinearConv", "ConvInteger") for kernel in kernels if "Conv" in kernel]


def _openvino_layers(model: Path) -> list[bool]:
    layers = [op.get_rt_info() for op in _compile(model, 1).get_runtime_model().get_ordered_ops()]
    return [
        layer["runtimePrecision"].astype(str) in ("u8", "i8")
        for layer in layers
        if layer["layerType"].astype(str) in ("Convolution", "FullyConnected")
    ]
