"""What each job gives the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from quantize_cli.numerics.tensors import Array, Feed


@dataclass(frozen=True)
class Job:
    model: Path
    flags: Sequence[object]  # how to read the samples and the answers
    data: Path  # to calibrate on
    evaluation: Sequence[object]  # flags that name other samples, and then their labels
    score: Callable[[Path], dict[str, float]] | None = None  # of a file, on those samples
    feeds: Callable[[], Sequence[Feed]] = tuple  # calibrate the peers; the first is timed
    tallies: Callable[[Path], Array] | None = None  # of a file, for each sample; see `fit`
    options: Sequence[str] = ()  # for quantizing alone


def session(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)
