"""Accuracy, task score and speed of a model against the float one."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_cli.data.sample import Samples, Split
from quantize_cli.drivers.answers import kept
from quantize_cli.drivers.driver import Driver
from quantize_cli.errors import InputError
from quantize_cli.graph.load import Source
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.targets import Format
from quantize_cli.prune.cuts import Pruned
from quantize_cli.recipe.options import Gates
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.recipe.task_names import TASK_NAMES
from quantize_cli.result import DataSummary, Pruning, Result, Size, Speed
from quantize_cli.runtime.session import Machine, Optimize
from quantize_cli.runtime.timing import Job, speeds_against_first
from quantize_cli.support.checkpoint import Checkpoint
from quantize_cli.support.lazy import Memo, chain, evenly
from quantize_cli.support.progress import log
from quantize_cli.tasks.choose import likely_flags
from quantize_cli.tasks.signal import Signal
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verify.gates import ON_ACCURACY, judged, requirements_of
from quantize_cli.verify.stand_in import (
    arithmetic_for,
    is_target,
    reference_arithmetic,
    stand_in_notes,
)
from quantize_cli.verify.trials import Trials

_TIMING_SECONDS, _GATE_SECONDS = 0.4, 3.0
"""A longer timing has a narrower interval, which is worth the wait where a gate rests on it."""
_ENOUGH_SAMPLES = 32  # One kind of sample in eight is missed by this many once in 70 runs.
_CHEAP_BYTES = 20e6  # A larger model gets that many only if some inputs are far quieter.
_CHANCE_DB = 3.0  # Two sets of samples differ by this much without either hiding anything.
_UNOPTIMIZED_SAMPLES = 2
"""A faulty kernel shows on any sample, and a model runs slowly without its fusions."""
_KERNEL_LOSS_DB = 10.0
"""Rounding makes fused and unfused outputs differ too, but leaves them about equally accurate."""
_BUSY = "Other programs kept the processor busy, so the speed-up is that on one thread."


@dataclass(frozen=True)
class Check:
    """Works on the samples that no calibration or search saw."""

    source: Source
    samples: Samples
    driver: Driver
    setup: TaskSetup
    task: Task[Any] | None
    recipe: Recipe
    shared: Memo = field(default_factory=Memo)
    """The variants of one model share it, so that the float model is run once."""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    looks: int = 1
    """How often a gate has been judged on these samples, this time included."""

    @property
    def format(self) -> Format:
        return self.recipe.format

    @property
    def gates(self) -> Gates:
        return self.recipe.gates

    def trials_on(self, samples: Split, reference: ir.Model) -> Trials:
        how = self.driver, self.setup, self.task, self.gates.min_sqnr is not None
        return Trials(
            reference, samples, *how, [*self.samples.loudness, *self.samples.check.loudness]
        )

    @property
    def trials(self) -> Trials:
        found = self.trials_on(self.samples.check, self.source.model)
        found = replace(found, metric=self.samples.metric, label="checking")
        return self.shared.once(("trials", len(self.samples.check)), lambda: found)

    def likely_flags(self) -> str:
        answer = self.trials.judge.reference[0]
        return " or ".join(likely_flags(self.setup, answer, self.samples.check[0]))

    def refuse_unmeasurable(self) -> None:
        """Before any work: a gate or a search that will have no figure."""
        gates, samples, target = self.gates, self.samples, self.format.target
        flag = "--min-sqnr" if gates.min_agreement is None else "--min-agreement"
        if samples.synthetic and (gates.min_sqnr, gates.min_agreement) != (None, None):
            raise InputError(
                f"{flag} cannot be checked: accuracy on made-up inputs says nothing about real "
                "ones. Give real samples with --data, or drop the gate."
            )
        if gates.min_agreement is not None and self.task is None:
            flags = self.likely_flags() or f"--task with one of {', '.join(TASK_NAMES)}"
            raise InputError(
                f"{self.source.label}: --min-agreement needs a task, to read the model's answers. "
                f"Give {flags}, or gate on --min-sqnr instead."
            )
        if (
            (tunes := self.recipe.strategy.tune) or gates.min_speedup is not None
        ) and not self.can_time:
            raise InputError(
                f"{'--tune' if tunes else '--min-speedup'} cannot be checked: a speed measured "
                f"here says nothing about --target {target.name}. Run this where the model will "
                "run, or leave it out."
            )

    def refuse_useless_score(self) -> None:
        """A gate on a score that the float model itself misses means nothing."""
        metric = self.trials.judge.metric if self.gates.max_drop is not None else None
        if metric is not None and metric.doubt is not None:
            raise InputError(f"--max-drop cannot be checked: {metric.doubt}")

    @property
    def arithmetic(self) -> Optimize:
        return arithmetic_for(self.format, self.driver.machine)

    @property
    def final_arithmetic(self) -> Optimize:
        """For a finished model. A device is too slow, or too strict, for the search's trials."""
        return "device" if self.driver.machine.device else self.arithmetic

    @property
    def can_time(self) -> bool:
        simulates = self.format.simulated_bits is not None
        return is_target(self.format.target, self.driver.machine) and not simulates

    def speeds(self, first: ir.Model | Path, *others: ir.Model | Path) -> list[Speed]:
        """Of the others against the first. None where this machine is not the target."""
        if not self.can_time:
            return []
        log.debug("timing")
        sample = typical(self.samples.check)

        def jobs_on(machine: Machine) -> list[Job]:
            driver = replace(self.driver, machine=machine)
            return [driver.timed(model, sample) for model in (first, *others)]

        seconds = _TIMING_SECONDS if self.gates.min_speedup is None else _GATE_SECONDS
        return speeds_against_first(jobs_on, seconds, self.driver.machine)

    def result(self, model: ir.Model | Path, size: int, speeds: Sequence[Speed]) -> Result:
        """What any model's check gives. While a gate is undecided, it reads more samples."""
        samples, judge, how = self.samples, self.trials.judge, self.final_arithmetic
        found, louder = self.trials.answers(model, how)
        answers = kept(found)
        places = [sample.where for sample in samples.check.samples]
        agreement, exhibits = judge.verdict(answers, places, self.gates.min_agreement)
        agreement = agreement and replace(agreement, kl_by_kind=self._by_genre(model, answers))
        doubt = judge.metric and judge.metric.doubt
        result = Result(
            status="ok",
            model=self.source.label,
            target=self.format.target.name,
            data=data_summary(samples, self.looks),
            size=Size(self.source.size, size),
            speed=next(iter(speeds), None),
            outputs=() if samples.synthetic else judge.signal.qualities(answers, louder),
            task=judge.score(answers, with_interval=self.gates.max_drop is not None),
            agreement=agreement,
            exhibits=exhibits,
            notes=self._notes(speeds),
            warnings=(f"The task score means little: {doubt}",) if doubt else (),
        )
        wanted = (x for x in requirements_of(self.gates) if x.name in ON_ACCURACY)
        outcomes = {judged(result, x).outcome for x in wanted}
        if samples.widened and "undecided" in outcomes and "missed" not in outcomes:
            wider = samples.widened(3 * self.looks * len(samples.check))
            return replace(self, samples=wider, looks=self.looks + 1).result(model, size, speeds)
        # Where the task shows that the answers hold, the kernels have done no harm.
        if how == "all" and not (agreement and agreement.percent >= agreement.floor):
            result = replace(
                result, warnings=(*self._kernel_faults(model, answers), *result.warnings)
            )
        return (
            result if how == "device" else self._with_calibration_tails(result, model, how, answers)
        )

    def _by_genre(self, model: ir.Model | Path, answers: Sequence[Feed]) -> dict[str, float]:
        if not self.samples.own_check:
            return self.trials.judge.divergence_by_genre(answers)
        fresh = self.trials_on(self.samples.own_check, self.source.model)
        own = self.shared.once("own trials", lambda: replace(fresh, label="checking its own texts"))
        return own.judge.divergence_by_genre(own.answers(model, self.final_arithmetic)[0])

    def _notes(self, speeds: Sequence[Speed]) -> tuple[str, ...]:
        metric = self.trials.judge.metric
        notes = [metric.note if metric else None, *stand_in_notes(self.format, self.driver.machine)]
        notes += [_BUSY] * any(speed.busy for speed in speeds)
        suggests = self.recipe.task.task == "auto" and not self.samples.synthetic
        if suggests and self.task is None and (flags := self.likely_flags()):
            notes.append(f"Judged by SQNR. To judge the model's answers, try {flags}.")
        if reference_arithmetic(self.source.model) == "exact":
            notes.append("The source's own Q/DQ nodes were computed as written, and not fused.")
        return tuple(filter(None, notes))

    def _with_calibration_tails(
        self, result: Result, model: ir.Model | Path, how: Optimize, answers: Sequence[Feed]
    ) -> Result:
        """A few held-out samples can miss a bad tail. One among calibration's is real too."""
        samples, judge = self.samples, self.trials.judge
        more = evenly(samples.calibration, max(_ENOUGH_SAMPLES - len(samples.check), 0))
        peaks = [max(peak for peak, _ in x.values()) for x in samples.loudness if x]
        is_even = bool(peaks) and 2 * min(peaks) > np.median(peaks)
        is_dear = is_even and self.source.size > _CHEAP_BYTES
        if is_dear or not (more and samples.held_out and result.outputs and judge.sqnr_steers):
            return result
        exact = self.driver.answers(
            self.source.model, more, reference_arithmetic(self.source.model)
        )
        signal = Signal(chain([judge.reference, kept(exact)]), [*samples.check, *more], self.setup)
        wider = signal.qualities(itertools.chain(answers, self.driver.answers(model, more, how)))
        outputs = (
            replace(
                other,
                judged_on=f"{other.judged_on}, calibration samples included",
                pooled_sqnr_db=own.pooled_sqnr_db,
                agreement=own.agreement,
            )
            if other.sqnr_db < min(own.sqnr_db, other.pooled_sqnr_db) - _CHANCE_DB
            else own
            for own, other in zip(result.outputs, wider, strict=True)
        )
        return replace(result, outputs=tuple(outputs))

    def _kernel_faults(self, model: ir.Model | Path, optimized: Sequence[Feed]) -> list[str]:
        """A wrong axis or bias scale, or a saturating kernel, shows only once nodes are fused."""
        log.debug("running without graph optimization")
        plain = self.driver.answers(model, self.samples.check[:_UNOPTIMIZED_SAMPLES], "none")
        both = map(self.trials.judge.signal.qualities, (plain, optimized[:_UNOPTIMIZED_SAMPLES]))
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
        alone = replace(
            self.trials_on(self.samples.check, pruned.model), decisions=pruned.decisions
        )
        judge, answers = self.trials.judge, alone.judge.reference
        own = judge.signal.qualities(answers)
        added = alone.judge.signal.qualities(*alone.answers(quantized, self.arithmetic))
        own, added = ((), ()) if self.samples.synthetic else (own, added)
        measured = own, judge.score(answers), speeds[0].speedup if speeds else None, added
        shares, widths = tuple(pruned.tokens.values()), (pruned.widths, pruned.width_share)
        keep = round(statistics.geometric_mean(shares or [1]), 6)
        return Pruning(keep, pruned.layers, pruned.score, *measured, pruned.merged, shares, *widths)


def typical(feeds: Sequence[Feed]) -> Feed:
    """The middle one by size, of the first few."""
    some = by_size(feeds)
    return some[len(some) // 2]


def by_size(feeds: Sequence[Feed]) -> list[Feed]:
    """The first few."""
    return sorted(feeds[:9], key=lambda feed: sum(map(np.size, feed.values())))


def data_summary(samples: Samples, looks: int = 1) -> DataSummary:
    counts = len(samples.calibration_ids), len(samples.check)
    return DataSummary(samples.description, *counts, samples.held_out, samples.synthetic, looks)
