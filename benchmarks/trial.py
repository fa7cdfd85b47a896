"""One tool on one model: build, judge, time. Each stage is cached by the content it depends on."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import numpy as np
import onnx

from benchmarks import meter, peers, runtimes, tasks
from benchmarks.subjects import SUBJECTS, Prepared, prepare
from benchmarks.workspace import (
    QUANTIZE,
    FeedFolder,
    Record,
    Workspace,
    describe_files,
    digest,
    noting_failure,
    read_record,
    source_digest,
    write_feeds,
)
from quantize_cli.numerics.tensors import Feed

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
TIMING_S = 2.5
REPORT = "report.json"

# Part of the cache keys of what this code computes.
_JUDGE = digest([Path(tasks.__file__)])
_REPAIR = inspect.getsource(peers.repair)


@dataclass(frozen=True)
class Ours:
    """`{data}` is the data folder, `{feeds}` the calibration feeds, `{files}` their raw files."""

    flags: str = ""
    data: str = "--data {feeds}"
    remark: str = ""
    name = "ours"
    needs_repair = False

    @property
    def title(self) -> str:
        return f"`quantize {self.flags}".strip() + "`" + (self.remark and f", {self.remark}")

    def version(self) -> object:
        return source_digest(), version("onnxruntime"), self.flags, self.data

    def command(
        self, model: Path, output: Path, transformer: bool, **folders: Path
    ) -> list[object]:
        flags = [word.format(**folders) for word in shlex.split(f"{self.data} {self.flags}")]
        report = output.parent.with_name(REPORT)
        return [*QUANTIZE, model, "-o", output, "--report", report, *flags]


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    package: str
    function: Callable[..., None]
    settings: Mapping[str, object] = field(default_factory=dict)
    needs_repair: bool = True

    def version(self) -> object:
        code = inspect.getsource(self.function), self.needs_repair and _REPAIR
        return version(self.package), code, self.settings

    def command(
        self, model: Path, output: Path, transformer: bool, **folders: Path
    ) -> list[object]:
        settings = json.dumps({**self.settings, "transformer": transformer})
        script = [sys.executable, "-m", peers.__name__, self.function.__name__]
        return [*script, settings, model, folders["feeds"], output]


@dataclass(frozen=True)
class Trial:
    model: str
    tool: Ours | Peer
    samples: int | None = None  # calibrate on so many of the feeds, not on all
    evaluate: int | None = None  # likewise; with 0, the result is not run
    runtime: runtimes.Runtime = "cpu"
    threads: int = CORES
    timed: bool = True
    count_kernels: bool = False
    target: str | None = None  # whose rules the result must meet
    last: bool = False  # slow and of less interest, so left until the rest is done

    @property
    def name(self) -> str:
        return self.tool.name

    @property
    def title(self) -> str:
        return self.tool.title + (f", {self.samples} samples" if self.samples else "")

    def output(self, space: Workspace) -> Path:
        return space.results / self.model / "runs" / slug(self.title) / "output/model.onnx"

    def measure(self, space: Workspace) -> Record:
        subject, result = prepare(space, self.model), self.output(space)
        folder = result.parents[1]
        key = subject.key, self.tool.version()
        row = space.stage("build", folder, key, lambda: self._build(space, subject, result))
        if "error" in row:
            return row
        row |= {"float_bytes": subject.bytes, "smaller": subject.bytes / row["bytes"]}
        content = subject.key, row["digest"], version("onnxruntime"), version("openvino")
        for name, wanted, depends, compute in (
            ("quality", self.evaluate != 0, _JUDGE, lambda: self._judge(space, subject, result)),
            ("speed", self.timed, self.threads, lambda: self._time(space, subject, result)),
            ("kernels", self.count_kernels, None, lambda: self._kernels(result)),
            ("rules", self.target, key, lambda: self._check_rules(result)),
        ):
            if wanted and "error" not in row:
                stage = f"{name}-{self.runtime}-{self.evaluate}"
                row |= space.stage(stage, folder, (content, depends), noting_failure(compute))
        return row

    def _build(self, space: Workspace, subject: Prepared, result: Path) -> Record:
        folder = result.parents[1]
        shutil.rmtree(result.parent, ignore_errors=True)
        result.parent.mkdir(parents=True)
        feeds = subject.folder / "calibration"
        if self.samples:
            chosen = FeedFolder(feeds)[: self.samples]
            write_feeds(feeds := folder / "calibration", chosen)
        command = self.tool.command(
            _repaired(space, subject) if self.tool.needs_repair else subject.model,
            result,
            SUBJECTS[self.model].transformer,
            data=space.data,
            feeds=feeds,
            files=subject.folder / "files",
        )
        record = meter.measure(command, folder / "log.txt")
        return record | describe_files(result.parent.iterdir())

    def _observe(self, model: Path, runtime: runtimes.Runtime, subject: Prepared) -> list[Feed]:
        run, task = runtimes.load(model, runtime, CORES), SUBJECTS[self.model].task
        feeds = islice(FeedFolder(subject.folder / "evaluation"), self.evaluate)
        return [task.observe(run(feed), feed) for feed in feeds]

    def _judge(self, space: Workspace, subject: Prepared, result: Path) -> Record:
        saved = subject.folder / f"float-{self.evaluate}"

        def observe_float() -> Record:
            write_feeds(saved, self._observe(subject.model, "cpu", subject))
            return {}

        seen = self._observe(result, self.runtime, subject)
        space.stage(saved.name, subject.folder, (subject.key, _JUDGE), observe_float)
        labels = np.load(subject.folder / "labels.npy")[: self.evaluate]
        return tasks.judge(SUBJECTS[self.model].task, seen, list(FeedFolder(saved)), labels)

    def _time(self, space: Workspace, subject: Prepared, result: Path) -> Record:
        feed = FeedFolder(subject.folder / "calibration")[0]
        old, new = (runtimes.load(m, self.runtime, self.threads) for m in (subject.model, result))
        seconds = 0 if space.quick else TIMING_S
        return runtimes.interleave(lambda: old(feed), lambda: new(feed), seconds)

    def _kernels(self, result: Path) -> Record:
        record = {"integer_layers": runtimes.integer_layers(result, self.runtime)}
        for report in read_record(result.parent.with_name(REPORT)).get("results", ()):
            methods = [tensor["method"] for tensor in report["tensors"]]
            record["kl_ranges"] = f"{methods.count('kl')} of {len(methods)}"
        return record

    def _check_rules(self, result: Path) -> Record:
        onnx.checker.check_model(result, full_check=True)
        command = [*QUANTIZE, "inspect", str(result), "--target", str(self.target)]
        clean = subprocess.run(command, capture_output=True).returncode == 0
        return {"rules": "met" if clean else "broken"}


def _repaired(space: Workspace, subject: Prepared) -> Path:
    path = subject.folder / "repaired.onnx"
    key = subject.key, _REPAIR
    done = space.stage("repair", subject.folder, key, lambda: peers.repair(subject.model, path))
    return path if done["repaired"] else subject.model


def slug(title: str) -> str:
    return "-".join(re.findall(r"[a-z0-9.]+", title.lower()))
