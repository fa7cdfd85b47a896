"""Accuracy, task score and speed of a model against the float one."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_cli.data.sample import Metric, Samples
from quantize_cli.drivers.answers import kept
from quantize_cli.drivers.driver import Driver, unusable_sample
from quantize_cli.errors import InputError
from quantize_cli.graph.edit import spec_of
from quantize_cli.graph.load import Source
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.targets import Format
from quantize_cli.prune.replay import replaying, with_decisions
from quantize_cli.prune.tokens import Pruned
from quantize_cli.recipe.options import Gates
from quantize_cli.result import DataSummary, OutputQuality, Pruning, Result, Size, Speed
from quantize_cli.runtime.session import Optimize, RunError
from quantize_cli.runtime.timing import speeds_against_first
from quantize_cli.support.lazy import chain, evenly
from quantize_cli.support.progress import log
from quantize_cli.tasks.choose import likely_flags
from quantize_cli.tasks.judge import Judge
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verify.idle_inputs import Doubt, idle_input_doubts
from quantize_cli.verify.stand_in import (
    arithmetic_for,
    is_target,
    reference_arithmetic,
    stand_in_notes,
)

_TIMING_SECONDS, _GATE_SECONDS = 0.4, 3.0
"""A longer timing has a narrower interval, which is worth the wait where a gate rests on it."""
ENOUGH_SAMPLES = 32  # One kind of sample in eight is missed by this many once in 70 runs.
_CHANCE_DB = 3.0  # Two sets of samples differ by this much without either hiding anything.
_BUSY = 1.3  # On an idle machine, the ends of the speed-up's interval are closer than this.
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
    setup: TaskSetup
    task: Task[Any] | None
    format: Format
    gates: Gates
    suggests: bool = False
    """Whether to name the likely task, where the user named none and none was evident."""
    memory: dict[str, Judge] = field(default_factory=dict)
    """The variants of one model share it, so that the float model is run once."""

    def make_judge(
        self, reference: Sequence[Feed], samples: Sequence[Feed], metric: Metric | None
    ) -> Judge:
        holds_sqnr = self.gates.min_sqnr is not None
        return Judge(reference, samples, metric, self.setup, self.task, holds_sqnr)

    def likely_flags(self) -> str:
        return " or ".join(likely_flags(self.setup, self.judge.reference[0], self.samples.check[0]))

    @property
    def judge(self) -> Judge:
        if "judge" not in self.memory:
            check, metric = self.samples.check, self.samples.metric
            self.memory["judge"] = self.make_judge(self._reference(check), check, metric)
        return self.memory["judge"]

    def _reference(self, samples: Sequence[Feed]) -> Sequence[Feed]:
        how = reference_arithmetic(self.source.model)
        try:
            return kept(self.driver.answers(self.source.model, samples, how, "checking"))
        except RunError as error:
            raise unusable_sample(error) from error

    def refuse_useless_score(self) -> None:
        """Before any work: a gate on a score that the float model itself misses means nothing."""
        metric = self.judge.metric if self.gates.max_drop is not None else None
        if metric is not None and metric.doubt is not None:
            raise InputError(f"--max-drop cannot be checked: {metric.doubt}")

    def doubts(self) -> list[Doubt]:
        return idle_input_doubts(self.samples, [*map(spec_of, self.source.model.graph.outputs)])

    @property
    def arithmetic(self) -> Optimize:
        return arithmetic_for(self.format, self.driver.machine)

    @property
    def final_arithmetic(self) -> Optimize:
        """For a finished model. A device is too slow, or too strict, for the search's trials."""
        return "device" if self.driver.machine.device else self.arithmetic

    def answers(self, model: ir.Model | Path, optimize: Optimize = "all") -> Sequence[Feed]:
        return kept(self.driver.answers(model, self.samples.check, optimize, "checking"))

    def qualities(self, answers: Iterable[Feed]) -> tuple[OutputQuality, ...]:
        return () if self.samples.synthetic else self.judge.qualities(answers)

    def with_second_look(
        self, result: Result, model: ir.Model | Path, answers: Iterable[Feed]
    ) -> Result:
        """A few held-out samples can miss a bad tail. One among calibration's is real too."""
        samples = self.samples
        more = evenly(samples.calibration, max(ENOUGH_SAMPLES - len(samples.check), 0))
        if not (more and samples.held_out and result.outputs) or result.pruning:
            return result
        if not self.judge.sqnr_steers or self.driver.machine.device:
            return result
        reference = chain([self.judge.reference, self._reference(more)])
        judge = self.make_judge(reference, [*samples.check, *more], None)
        others = self.driver.answers(model, more, self.arithmetic)
        wider = judge.qualities(itertools.chain(answers, others))
        outputs = (
            replace(
                own,
                sqnr_db=other.sqnr_db,
                judged_on=f"{other.judged_on}, calibration samples included",
            )
            if other.sqnr_db < min(own.sqnr_db, other.pooled_sqnr_db) - _CHANCE_DB
            else own
            for own, other in zip(result.outputs, wider, strict=True)
        )
        return replace(result, outputs=tuple(outputs))

    def speeds(self, *models: ir.Model | Path) -> list[Speed]:
        """Of each model against the float one. None where this machine is not the target."""
        machine = self.driver.machine
        if not is_target(self.format.target, machine) or self.format.simulated_bits is not None:
            return []
        log.debug("timing")
        sample = typical(self.samples.check)
        jobs = [self.driver.timed(model, sample) for model in (self.source.model, *models)]
        gated = self.gates.min_speedup is not None
        return speeds_against_first(jobs, _GATE_SECONDS if gated else _TIMING_SECONDS, machine)

    def result(self, answers: Sequence[Feed], size: int, speeds: Sequence[Speed]) -> Result:
        """What any model's check gives, before its layers and warnings."""
        metric, notes = self.judge.metric, stand_in_notes(self.format, self.driver.machine)
        if speeds and speeds[0].high > _BUSY * speeds[0].low:
            notes.append(
                "The timings varied widely, as on a busy machine. Time it again when idle."
            )
        is_real = not self.samples.synthetic
        if self.suggests and self.task is None and is_real and (flags := self.likely_flags()):
            notes.append(f"Judged by SQNR. To judge the model's answers, try {flags}.")
        if reference_arithmetic(self.source.model) == "exact":
            notes.append("The source's own Q/DQ nodes were computed as written, and not fused.")
        places, floor = self.samples.check_places, self.gates.min_agreement
        agreement, exhibits = self.judge.verdict(answers, places, floor)
        return Result(
            status="ok",
            model=self.source.label,
            target=self.format.target.name,
            data=data_summary(self.samples),
            size=Size(self.source.size, size),
            speed=next(iter(speeds), None),
            outputs=self.qualities(answers),
            task=self.judge.score(answers),
            agreement=agreement,
            exhibits=exhibits,
            notes=(*([metric.note] if metric and metric.note else []), *notes),
            warnings=(f"The task score means little: {metric.doubt}",)
            if metric and metric.doubt
            else (),
        )

    def kernel_faults(self, model: ir.Model | Path, optimized: Sequence[Feed]) -> list[str]:
        """A wrong axis or bias scale, or a saturating kernel, shows only once nodes are fused."""
        if self.arithmetic != "all":
            return []
        log.debug("running without graph optimization")
        plain = self.driver.answers(model, self.samples.check[:_UNOPTIMIZED_SAMPLES], "none")
        both = map(self.judge.qualities, (plain, optimized[:_UNOPTIMIZED_SAMPLES]))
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
            quantization = self.make_judge(answers, samples, None).qualities(replayed)
        speedup = speeds[0].speedup if speeds else None
        measured = self.qualities(answers), self.judge.score(answers), speedup, quantization
        return Pruning(pruned.keep, pruned.layers, pruned.score, *measured, pruned.merged)


def typical(feeds: Sequence[Feed]) -> Feed:
    """The middle one by size, of the first few."""
    some = by_size(feeds)
    return some[len(some) // 2]


def by_size(feeds: Sequence[Feed]) -> list[Feed]:
    """The first few."""
    return sorted(feeds[:9], key=lambda feed: sum(map(np.size, feed.values())))


def data_summary(samples: Samples) -> DataSummary:
    counts = len(samples.calibration), len(samples.check)
    return DataSummary(samples.description, *counts, samples.held_out, samples.synthetic)
