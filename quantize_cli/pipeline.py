"""The whole tool: prepare, prune, plan, rescale, calibrate, allocate, emit and verify."""

from dataclasses import replace
from functools import partial

from quantize_cli.graph.load import Source
from quantize_cli.job import Job
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.pruner import Pruner
from quantize_cli.result import Analysis, Result
from quantize_cli.search.quantizer import Allocation
from quantize_cli.stages.calibrate import calibrated
from quantize_cli.stages.compare import compared
from quantize_cli.stages.plan import planned
from quantize_cli.stages.prepare import Baseline, for_four_bits, prepared, with_less_work
from quantize_cli.stages.prune import Decision, decisions, fixed_cuts, pruner_for
from quantize_cli.stages.rescale import rescaled
from quantize_cli.stages.search import analyzed, decided
from quantize_cli.stages.verify import written
from quantize_cli.stages.write import Destination


def run(job: Job, destination: Destination) -> Result:
    """Only a result whose status is "ok" reaches the destination."""

    def decide(cuts: Cuts, room_db: float | None) -> Decision:
        baseline, start = _start(job, cuts, room_db)
        return Decision(baseline, decided(start, baseline, job.check, job.saved, job.variant))

    found = decisions(_pruner(job)[1], job.check, job.saved, decide)
    return written(next(found), found, job.check, job.record(), destination, job.variant)


def analyze(job: Job) -> Analysis:
    baseline, start = _start(job, fixed_cuts(_pruner(job)[1], job.check))
    return analyzed(start, baseline, job.check)


def compare(job: Job, other: Source) -> Result:
    job.check.refuse_useless_score()
    return compared(job.check, other)


def _pruner(job: Job) -> tuple[Baseline, Pruner]:
    fmt = job.recipe.format
    how = job.source.model, job.samples, fmt, job.driver
    whole = job.shared.once(("prepared", fmt.opset), partial(prepared, *how))
    return whole, job.shared.once(("pruner", fmt.opset), partial(pruner_for, whole, job.check))


def _start(job: Job, cuts: Cuts, room_db: float | None = None) -> tuple[Baseline, Allocation]:
    """The float model, and the precisions that it gets before any harm is measured."""
    samples, recipe, (whole, pruner) = job.samples, job.recipe, _pruner(job)

    def lighter() -> Baseline:
        pruned = replace(pruner.pruned(cuts), room_db=room_db) if cuts else None
        return with_less_work(whole, pruned, recipe.format)

    baseline = job.shared.once(("pruned", recipe.format.opset, cuts), lighter)
    if recipe.format.precision.blocks:
        # Only error feedback, which needs real samples, gains from a rotation.
        rotates = bool(recipe.effort.rounding_rows and samples.fit and not samples.synthetic)
        rotates = rotates and not (job.setup.loop and job.setup.loop.task == "generate")
        rotates = job.saved.rotated if job.saved else rotates
        key = "for 4 bits", recipe.format.opset, rotates, cuts
        how = rotates, recipe.scope, job.saved.layers if job.saved else ()
        baseline = job.shared.once(key, partial(for_four_bits, baseline, *how))
    job.check.refuse_useless_score()
    draft = planned(baseline, recipe, job.saved, retry=job.task is not None)
    draft = rescaled(draft, baseline.reference, samples, recipe)
    return baseline, calibrated(draft, job.check, job.driver, cuts)
