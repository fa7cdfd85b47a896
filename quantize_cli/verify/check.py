"""Accuracy, task score and speed of a model against the float one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantize_cli.data.sample import Samples
from quantize_cli.drivers.answers import kept
from quantize_cli.drivers.driver import Driver, unusable_sample
from quantize_cli.graph.load import Source
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.targets import Format
from quantize_cli.prune.replay import replaying, with_decisions
from quantize_cli.prune.tokens import Pruned
from quantize_cli.recipe.options import Gates
from quantize_cli.result import DataSummary, OutputQuality, Pruning, Result, Size, Speed
from quantize_cli.runtime.session import Optimize, RunError
from quantize_cli.runtime.timing import speed_of, time_interleaved
from quantize_cli.support.progress import log
from quantize_cli.tasks.task import Task
from quantize_cli.verify.stand_in import arithmetic_for, is_target, stand_in_notes

_TIMING_SECONDS, _GATE_SECONDS = 0.4, 3.0
"""A longer timing has a narrower interval, which is worth the wait where a gate rests on it."""
_UNOPTIMIZED_SAMPLES = 2
"""A faulty kernel shows on any sample, and a model runs slowly without its fusions."""
_KERNEL_LOSS_DB = 10.0
"""Rounding makes fused and unfused outputs differ too, but leaves them about equally accurate."""


@dataclass(frozen=True)
class Check:
    """Works on the samples that no calibration or search saw."""

    source: Source
    samples: Samples
    driver: Driver
    task_type: type[Task]
    format: Format
    gates: Gates

    @cached_property
    def task(self) -> Task:
        try:
            reference = self.answers(self.source.model)
        except RunError as error:
            raise unusable_sample(error) from error
        return self.task_type(reference, self.samples.check, self.samples.metric)

    @property
    def arithmetic(self) -> Optimize:
        return arithmetic_for(self.format, self.driver.machine)

    def answers(self, model: ir.Model | Path, optimize: Optimize = "all") -> Sequence[Feed]:
        return kept(self.driver.answers(model, self.samples.check, optimize, "checking"))

    def qualities(self, answers: Iterable[Feed]) -> tuple[OutputQuality, ...]:
        return () if self.samples.synthetic else self.task.qualities(answers)

    def speeds(self, *models: ir.Model | Path) -> list[Speed]:
        """Of each model against the float one. None where this machine is not the target."""
        machine = self.driver.machine
        if not is_target(self.format.target, machine) or self.format.simulated_bits is not None:
            return []
        log.debug("timing")
        sample = typical(self.samples.check)
        runs = [partial(self.driver.load(model), sample) for model in (self.source.model, *models)]
        gated = self.gates.min_speedup is not None
        times = time_interleaved(runs, _GATE_SECONDS if gated else _TIMING_SECONDS)
        return [speed_of(times[:, 0], column, machine) for column in times.T[1:]]

    def result(self, answers: Sequence[Feed], size: int, speeds: Sequence[Speed]) -> Result:
        """What any model's check gives, before its layers and warnings."""
        return Result(
            status="ok",
            model=self.source.label,
            target=self.format.target.name,
            data=data_summary(self.samples),
            size=Size(self.source.size, size),
            speed=next(iter(speeds), None),
            outputs=self.qualities(answers),
            task=self.task.score(answers),
            notes=tuple(stand_in_notes(self.format, self.driver.machine)),
        )

    def kernel_faults(self, path: Path, optimized: Sequence[Feed]) -> list[str]:
        """A wrong axis or bias scale, or a saturating kernel, shows only once nodes are fused."""
        if self.arithmetic != "all":
            return []
        log.debug("running without graph optimization")
        plain = self.driver.answers(path, self.samples.check[:_UNOPTIMIZED_SAMPLES], "none")
        both = map(self.task.qualities, (plain, optimized[:_UNOPTIMIZED_SAMPLES]))
        for as_written, fused in zip(*both, strict=True):
            before, after = as_written.pooled_sqnr_db, fused.pooled_sqnr_db
            if after < min(before - _KERNEL_LOSS_DB, 30) and fused.agreement_kind != "exact":
                return [
                    f"onnxruntime's optimized kernels give {after:.1f} dB on '{fused.name}', where "
                    f"the model as written gives {before:.1f} dB. The figures are the kernels'."
                ]
        return []

    def pruning(self, pruned: Pruned, quantized: ir.Model, speeds: Sequence[Speed]) -> Pruning:
        """What pruning loses alone, and what quantization loses with the same tokens kept."""
        answers, samples = self.answers(pruned.model), self.samples.check
        quantization: tuple[OutputQuality, ...] = ()
        if not self.samples.synthetic:
            decided = with_decisions(pruned.model, pruned.decisions, samples, self.driver)
            model = replaying(quantized, pruned.decisions)
            replayed = self.driver.answers(model, decided, self.arithmetic, "checking")
            quantization = self.task_type(answers, samples).qualities(replayed)
        speedup = speeds[0].speedup if speeds else None
        measured = self.qualities(answers), self.task.score(answers), speedup, quantization
        return Pruning(pruned.keep, pruned.layers, pruned.score, *measured, pruned.merged)


def typical(feeds: Sequence[Feed]) -> Feed:
    """The middle one by size, of the first few."""
    some = [feeds[index] for index in range(min(len(feeds), 9))]
    return sorted(some, key=lambda feed: sum(map(np.size, feed.values())))[len(some) // 2]


def data_summary(samples: Samples) -> DataSummary:
    counts = len(samples.calibration), len(samples.check)
    return DataSummary(samples.description, *counts, samples.held_out, samples.synthetic)
