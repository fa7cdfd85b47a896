"""The whole tool: load, prepare, plan, rescale, calibrate, search, emit, verify."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantize_cli.audit.coverage import coverage_of
from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.emit.provenance import record_of
from quantize_cli.errors import QuantizeError, printable
from quantize_cli.folder.save import StagedFolder, staged_folder
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.load import Source
from quantize_cli.graph.save import Staged, staged
from quantize_cli.plan.types import all_float
from quantize_cli.recipe.resolve import Recipe, idle_options
from quantize_cli.result import Analysis, Result
from quantize_cli.search.candidates import Proposal
from quantize_cli.stages.calibrate import calibrated
from quantize_cli.stages.compare import compared
from quantize_cli.stages.plan import planned
from quantize_cli.stages.prepare import Baseline, prepared
from quantize_cli.stages.rescale import rescaled
from quantize_cli.stages.search import analyzed, searched
from quantize_cli.stages.verify import nothing_quantized, verified
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verify.check import Check
from quantize_cli.verify.gates import apply_gates
from quantize_cli.verify.shortfalls import with_shortfalls


@dataclass(frozen=True)
class Job:
    """All that a run works from. No stage sees it: each is handed the parts that it uses."""

    source: Source
    samples: Samples
    recipe: Recipe
    driver: Driver
    setup: TaskSetup = field(default_factory=TaskSetup)
    task: Task[Any] | None = None

    @cached_property
    def check(self) -> Check:
        recipe = self.recipe
        how = self.driver, self.setup, self.task, recipe.format, recipe.gates
        return Check(self.source, self.samples, *how, suggests=recipe.task.task == "auto")

    def record(self) -> dict[str, str]:
        provider = self.driver.machine.provider
        task = self.task.name if self.task else self.recipe.options.task
        return record_of(
            replace(self.recipe.options, task=task), self.source, self.samples, provider
        )


def run(job: Job, output: Path | None) -> Result:
    """Quantize the job's model. The output is replaced only by a result whose status is "ok"."""
    started, recipe = time.perf_counter(), job.recipe
    with _naming(job.source.label):
        baseline, proposal = _proposed(job)
        if all_float(proposal.choices) and not baseline.keeps_trained_scales:
            return nothing_quantized(job.source.label, proposal)
        proposal = searched(proposal, baseline, job.check, recipe)
        candidate = proposal.candidates.build(proposal.choices)
        candidate.model.metadata_props.update(job.record())
        with _staged(candidate.model, job.source, output) as file:
            result = verified(job.check, baseline, proposal, candidate, file)
            result = replace(
                result, output=str(output) if output else None, method=recipe.ranges.method
            )
            result = _verdict(result, candidate.model, (*baseline.doubts, *proposal.doubts), job)
            if result.status == "ok":
                file.commit()
    return replace(result, seconds=time.perf_counter() - started)


def analyze(job: Job) -> Analysis:
    with _naming(job.source.label):
        baseline, proposal = _proposed(job)
        return analyzed(proposal, baseline, job.check, job.recipe)


def compare(job: Job, other: Source) -> Result:
    started = time.perf_counter()
    with _naming(job.source.label):
        job.check.refuse_useless_score()
        result = _verdict(compared(job.check, other), other.model, (), job)
    return replace(result, seconds=time.perf_counter() - started)


def _staged(
    model: ir.Model, source: Source, output: Path | None
) -> contextlib.AbstractContextManager[Staged | StagedFolder]:
    if isinstance(source, FolderSource):
        return staged_folder(model, source, output)
    return staged(model, output)


def _verdict(result: Result, model: ir.Model, doubts: Sequence[str], job: Job) -> Result:
    result = replace(result, warnings=(*idle_options(job.recipe), *result.warnings))
    doubts = (*doubts, *job.check.doubts())
    result = with_shortfalls(result, coverage_of(model), doubts, job.recipe, job.task)
    return apply_gates(result, job.recipe.gates)


def _proposed(job: Job) -> tuple[Baseline, Proposal]:
    source, samples, recipe, driver = job.source, job.samples, job.recipe, job.driver
    baseline = prepared(source.model, samples, recipe.format, recipe.pruning, driver)
    job.check.refuse_useless_score()
    draft = planned(baseline, recipe.scope, recipe.format, retry=job.task is not None)
    draft = rescaled(draft, baseline.witness, samples, recipe)
    return baseline, calibrated(draft, source.sha256, samples, recipe, driver)


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """Make every error name the model."""
    try:
        yield
    except QuantizeError as error:
        if not str(error).startswith(label):
            error.args = (f"{printable(label)}: {error}",)
        raise
