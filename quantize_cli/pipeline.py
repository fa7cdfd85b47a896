"""The whole tool: load, prepare, plan, rescale, calibrate, search, emit, verify."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantize_cli.audit.coverage import coverage_of
from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.emit.provenance import CHOICES_KEY, record_of
from quantize_cli.errors import QuantizeError, printable
from quantize_cli.graph.load import Source
from quantize_cli.plan.draft import Draft
from quantize_cli.plan.types import all_float
from quantize_cli.recipe.resolve import Recipe, idle_options
from quantize_cli.recipe.variants import VARIANTS
from quantize_cli.result import Analysis, Result
from quantize_cli.search.candidates import Proposal
from quantize_cli.search.saved import Saved, check_layers, saved_from
from quantize_cli.stages.calibrate import before_rescaling, observed, proposed, unsafe_tensors
from quantize_cli.stages.compare import compared
from quantize_cli.stages.plan import planned
from quantize_cli.stages.prepare import Baseline, prepared
from quantize_cli.stages.rescale import rescaled
from quantize_cli.stages.search import analyzed, replayed, searched
from quantize_cli.stages.verify import nothing_quantized, verified
from quantize_cli.stages.write import Destination, destination_for
from quantize_cli.tasks.judge import Judge
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verify.check import Check
from quantize_cli.verify.gates import apply_gates
from quantize_cli.verify.idle_inputs import Doubt
from quantize_cli.verify.shortfalls import with_shortfalls
from quantize_cli.verify.stand_in import checking_machine


@dataclass(frozen=True)
class Job:
    """All that a run works from. No stage sees it: each is handed the parts that it uses."""

    source: Source
    samples: Samples
    recipe: Recipe
    driver: Driver
    setup: TaskSetup = field(default_factory=TaskSetup)
    task: Task[Any] | None = None
    saved: Saved | None = None
    memory: dict[str, Judge] = field(default_factory=dict)

    @cached_property
    def check(self) -> Check:
        recipe = self.recipe
        machine = checking_machine(recipe.format.target, self.driver.machine)
        how = (
            replace(self.driver, machine=machine),
            self.setup,
            self.task,
            recipe.format,
            recipe.gates,
        )
        return Check(
            self.source, self.samples, *how, suggests=recipe.task.task == "auto", memory=self.memory
        )

    def record(self) -> dict[str, str]:
        provider = self.driver.machine.provider
        task = self.task.name if self.task else self.recipe.options.task
        options = replace(self.recipe.options, task=task)
        chosen = {CHOICES_KEY: self.saved.sha256} if self.saved else {}
        return record_of(options, self.source, self.samples, provider) | chosen


def run(job: Job, output: Path | None, is_named: bool = True) -> Result:
    """The output is replaced only by a result whose status is "ok".

    Unless the user named that very file, it must also be this tool's own, and unchanged.
    """
    return run_variants({None: job}, output, is_named)[0]


def run_variants(
    jobs: Mapping[str | None, Job], output: Path | None, is_named: bool = False
) -> list[Result]:
    """The jobs differ only in their formats. `output` is a folder's, or the files' common name."""
    first = next(iter(jobs.values()))
    source, results, started = first.source, [], time.perf_counter()
    for_web = first.recipe.format.target.for_transformers_js and first.recipe.task.driver is None
    with (
        destination_for(source, output, list(jobs), is_named, for_web) as destination,
        _naming(source.label),
    ):
        for name, baseline, proposal in _decided_together(jobs):
            result = _written(jobs[name], baseline, proposal, destination, name)
            seconds, started = time.perf_counter() - started, time.perf_counter()
            results.append(replace(result, variant=name, seconds=seconds))
        if written := [index for index, result in enumerate(results) if result.status == "ok"]:
            last = results[written[-1]]
            results[written[-1]] = replace(last, notes=(*last.notes, *destination.finish()))
    return results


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


def _verdict(result: Result, model: ir.Model, doubts: Sequence[Doubt], job: Job) -> Result:
    result = replace(result, warnings=(*idle_options(job.recipe), *result.warnings))
    doubts = (*doubts, *job.check.doubts())
    coverage, warnings = coverage_of(model, job.source.model), [x.warning for x in doubts]
    result = with_shortfalls(result, coverage, warnings, job.recipe, job.task)
    unproven = next(filter(None, (doubt.against_gates for doubt in doubts)), None)
    return apply_gates(result, job.recipe.gates, unproven)


def _prepared(job: Job) -> Baseline:
    recipe = job.recipe
    baseline = prepared(job.source.model, job.samples, recipe.format, recipe.pruning, job.driver)
    job.check.refuse_useless_score()
    return baseline


def _drafted(job: Job, baseline: Baseline) -> Draft:
    draft = planned(baseline, job.recipe.scope, job.recipe.format, retry=job.task is not None)
    if job.saved:
        check_layers(job.saved, draft.layers)
    return rescaled(draft, baseline.witness, job.samples, job.recipe)


def _proposed(job: Job) -> tuple[Baseline, Proposal]:
    return next(_proposals([job]))


def _proposals(jobs: Iterable[Job]) -> Iterator[tuple[Baseline, Proposal]]:
    """The first job calibrates for all."""
    baselines: dict[int, Baseline] = {}
    unsafe: dict[int, frozenset[str]] = {}
    shared = None
    for job in jobs:
        samples, recipe, opset = job.samples, job.recipe, job.recipe.format.opset
        if opset not in baselines:
            baselines[opset] = _prepared(job)
        draft = _drafted(job, baselines[opset])
        if recipe.format.half:
            if opset not in unsafe:
                unsafe[opset] = unsafe_tensors(draft.model, samples, job.driver)
            draft = replace(draft, unsafe_in_half=unsafe[opset])
        found = shared or observed(draft, job.source.sha256, samples, recipe, job.driver)
        shared = shared or before_rescaling(found, draft)
        yield baselines[opset], proposed(draft, found, samples, recipe, job.check.driver)


def _decided(job: Job, baseline: Baseline, proposal: Proposal) -> Proposal:
    if all_float(proposal.choices) and not baseline.keeps_trained_scales:
        return proposal
    if job.saved:
        return replayed(proposal, baseline, job.check, job.recipe, job.saved)
    return searched(proposal, baseline, job.check, job.recipe)


def _decided_together(
    jobs: Mapping[str | None, Job],
) -> Iterator[tuple[str | None, Baseline, Proposal]]:
    done: dict[str | None, Proposal] = {}
    for (name, job), (baseline, proposal) in zip(
        jobs.items(), _proposals(jobs.values()), strict=True
    ):
        like = done.get(VARIANTS[name].follows) if name else None
        if like and job.recipe.format.own_operators and not job.recipe.effort.polish_samples:
            # The same weights, and float16 adds too little to change what the search found.
            proposal.candidates.rounder.done.update(like.candidates.rounder.done)
            if job.recipe.strategy.size_first and not job.saved:
                yield name, baseline, replace(proposal, choices=like.choices)
                continue
        done[name] = _decided(job, baseline, proposal)
        yield name, baseline, done[name]


def _written(
    job: Job,
    baseline: Baseline,
    proposal: Proposal,
    destination: Destination,
    variant: str | None,
) -> Result:
    if all_float(proposal.choices) and not baseline.keeps_trained_scales:
        return nothing_quantized(job.source.label, proposal)
    candidate, saved = proposal.candidates.finished(proposal.choices), saved_from(proposal)
    candidate.model.metadata_props.update(job.record() | {CHOICES_KEY: saved.sha256})
    with destination.staged(candidate.model, variant) as file:
        result, doubts = verified(job.check, baseline, proposal, candidate, file)
        result = replace(
            destination.named(result, variant),
            method=job.recipe.ranges.method,
            choices=asdict(saved),
        )
        doubts += map(Doubt, (*baseline.doubts, *proposal.doubts))
        result = _verdict(result, candidate.model, doubts, job)
        if result.status == "ok":
            destination.keep(file, variant)
    return result


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """Make every error name the model."""
    try:
        yield
    except QuantizeError as error:
        if not str(error).startswith(label):
            error.args = (f"{printable(label)}: {error}",)
        raise
