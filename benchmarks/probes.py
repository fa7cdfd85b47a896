"""Measurements of our tool that write no model. Some reach into it, to see one stage alone."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

import quantize_cli
from benchmarks import meter, runtimes
from benchmarks.subjects import prepare
from benchmarks.trial import CORES, slug
from benchmarks.workspace import (
    QUANTIZE,
    FeedFolder,
    Record,
    Workspace,
    noting_failure,
    source_digest,
)

PASS_SAMPLES = 32
PASS_ROUNDS = 5


@dataclass(frozen=True)
class Probe:
    model: str
    title: str
    function: Callable[[Workspace, str], Record]
    last: bool = False
    name = "ours"

    def measure(self, space: Workspace) -> Record:
        key = source_digest(), self.model and prepare(space, self.model).key
        folder = space.results / self.model / "runs" / slug(self.title)
        folder.mkdir(parents=True, exist_ok=True)
        compute = noting_failure(lambda: self.function(space, self.model))
        return space.stage("speed", folder, key, compute)


def help_time(space: Workspace, model: str) -> Record:
    runs = [meter.measure([*QUANTIZE, "--help"], space.results / "help.txt") for _ in range(7)]
    return runs[0] | {"seconds": statistics.median(run["seconds"] for run in runs)}


def calibration_pass(space: Workspace, model: str) -> Record:
    """Replays the pass of a real `--effort fast` run, in turn with plain inference."""
    from quantize_cli.calibrate import collect
    from quantize_cli.drivers import tapping

    subject = prepare(space, model)
    feeds = FeedFolder(subject.folder / "calibration")[:PASS_SAMPLES]
    prepared, tensors, run, _ = _first_call(
        collect,
        "observe",
        lambda: quantize_cli.quantize(
            subject.model, feeds, output=subject.folder / "unused.onnx", effort="fast"
        ),
    )
    run = tapping.Pass(feeds, run.machine, optimize=run.optimize)
    session = tapping.worker_session(tapping.with_taps(prepared, tensors)[0], run.machine)
    plain = runtimes.load(subject.model, "cpu", CORES)
    plain(feeds[0])
    with mock.patch.object(tapping, "worker_session", return_value=session):
        rounds = [
            (
                _seconds(lambda: [plain(feed) and None for feed in feeds]),
                _seconds(lambda: collect.collect(prepared, list(tensors), run)),
            )
            for _ in range(PASS_ROUNDS)
        ]
    inference, calibration = np.median(rounds, axis=0).tolist()
    return {
        "inference_s": inference,
        "calibration_s": calibration,
        "ratio": statistics.median(second / first for first, second in rounds),
    }


def feeds_from_flags(space: Workspace, model: str, flags: str) -> Record:
    """How far each feed that the command makes from image files is from the nearest of ours."""
    from quantize_cli import cli, pipeline

    subject = prepare(space, model)
    words = [
        subject.model,
        "-o",
        subject.folder / "unused.onnx",
        "--data",
        subject.folder / "files",
    ]
    job, _ = _first_call(pipeline, "run", lambda: cli.run([*map(str, words), *flags.split()]))
    expected = list(FeedFolder(subject.folder / "calibration"))
    nearest = [
        min(np.abs(array - other[name]).max() for other in expected)
        for feed in job.samples.calibration
        for name, array in feed.items()
    ]
    return {"difference": float(max(nearest))}


class _Reached(BaseException):
    """Not an Exception, which the tool would report as its own fault."""


def _first_call(module: object, function: str, start: Callable[[], object]) -> tuple[Any, ...]:
    """Runs `start` until it calls `module.function`, and returns that call's arguments."""
    with (
        mock.patch.object(module, function, side_effect=_Reached) as stop,
        contextlib.suppress(_Reached),
    ):
        start()
    return tuple(stop.call_args.args)


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
