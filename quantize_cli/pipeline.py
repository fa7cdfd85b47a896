"""The whole tool: load, prepare, plan, rescale, calibrate, search, emit, verify."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.emit.provenance import record_of
from quantize_cli.errors import QuantizeError
from quantize_cli.graph.load import Source
from quantize_cli.graph.save import staged
from quantize_cli.plan.types import all_float
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.result import Analysis, Result
from quantize_cli.search.candidates import Proposal
from quantize_cli.stages.calibrate import calibrated
from quantize_cli.stages.compare import compared
from quantize_cli.stages.plan import planned
from quantize_cli.stages.prepare import Baseline, prepared
from quantize_cli.stages.rescale import rescaled
from quantize_cli.stages.search import analyzed, searched
from quantize_cli.stages.verify import nothing_quantized, verified
from quantize_cli.tasks import task_named
from quantize_cli.verify.check import Check
from quantize_cli.verify.gates import apply_gates


@dataclass(frozen=True)
class Job:
    """All that a run works from. No stage sees it: each is handed the parts that it uses."""

    source: Source
    samples: Samples
    recipe: Recipe
    driver: Driver

    def check(self) -> Check:
        how = task_named(self.recipe.task), self.recipe.format, self.recipe.gates
        return Check(self.source, self.samples, self.driver, *how)

    def record(self) -> dict[str, str]:
        provider = self.driver.machine.provider
        return record_of(self.recipe.options, self.source, self.samples, provider)


def run(job: Job, output: Path | None) -> Result:
    """Quantize the job's model. The output is replaced only by a result whose status is "ok"."""
    started, recipe = time.perf_counter(), job.recipe
    with _naming(job.source.label):
        baseline, proposal = _proposed(job)
        if all_float(proposal.choices):
            return nothing_quantized(job.source.label, proposal)
        proposal = searched(proposal, baseline, job.source.model, job.samples, recipe)
        candidate = proposal.candidates.build(proposal.choices)
        candidate.model.metadata_props.update(job.record())
        with staged(candidate.model, output) as file:
            result = verified(job.check(), baseline, proposal, candidate, file)
            result = replace(
                result, output=str(output) if output else None, method=recipe.ranges.method
            )
            result = apply_gates(result, recipe.gates)
            if result.status == "ok":
                file.commit()
    return replace(result, seconds=time.perf_counter() - started)


def analyze(job: Job) -> Analysis:
    with _naming(job.source.label):
        baseline, proposal = _proposed(job)
        return analyzed(proposal, baseline, job.source, job.samples, job.recipe)


def compare(job: Job, other: Source) -> Result:
    started = time.perf_counter()
    with _naming(job.source.label):
        result = apply_gates(compared(job.check(), other), job.recipe.gates)
    return replace(result, seconds=time.perf_counter() - started)


def _proposed(job: Job) -> tuple[Baseline, Proposal]:
    source, samples, recipe, driver = job.source, job.samples, job.recipe, job.driver
    baseline = prepared(source.model, samples, recipe.format, recipe.pruning, driver)
    draft = planned(baseline, recipe.scope, recipe.format)
    draft = rescaled(draft, baseline.witness, samples, recipe)
    return baseline, calibrated(draft, source.sha256, samples, recipe, driver)


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """Make every error name the model."""
    try:
        yield
    except QuantizeError as error:
        if not str(error).startswith(label):
            error.args = (f"{label}: {error}",)
        raise
