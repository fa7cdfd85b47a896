"""The whole tool: prepare, plan, rescale, calibrate, allocate, emit and verify."""

from functools import partial

from quantize_cli.graph.load import Source
from quantize_cli.job import Job
from quantize_cli.result import Analysis, Result
from quantize_cli.search.quantizer import Allocation
from quantize_cli.stages.calibrate import calibrated
from quantize_cli.stages.compare import compared
from quantize_cli.stages.plan import planned
from quantize_cli.stages.prepare import Baseline, for_four_bits, prepared
from quantize_cli.stages.rescale import rescaled
from quantize_cli.stages.search import analyzed, decided
from quantize_cli.stages.verify import written
from quantize_cli.stages.write import Destination


def run(job: Job, destination: Destination) -> Result:
    """Only a result whose status is "ok" reaches the destination."""
    baseline, start = _start(job)
    allocation = decided(start, baseline, job.check, job.saved, job.variant)
    return written(allocation, baseline, job.check, job.record(), destination, job.variant)


def analyze(job: Job) -> Analysis:
    baseline, start = _start(job)
    return analyzed(start, baseline, job.check)


def compare(job: Job, other: Source) -> Result:
    job.check.refuse_useless_score()
    return compared(job.check, other)


def _start(job: Job) -> tuple[Baseline, Allocation]:
    """The float model, and the precisions that it gets before any harm is measured."""
    samples, recipe, driver = job.samples, job.recipe, job.driver
    baseline = job.shared.once(
        ("prepared", recipe.format.opset),
        lambda: prepared(job.source.model, samples, recipe.format, recipe.pruning, driver),
    )
    if recipe.format.precision.blocks:
        # Only error feedback, which needs real samples, gains from a rotation.
        rotates = bool(recipe.effort.rounding_rows and samples.fit and not samples.synthetic)
        rotates = rotates and not (job.setup.loop and job.setup.loop.task == "generate")
        rotates = job.saved.rotated if job.saved else rotates
        key = "for 4 bits", recipe.format.opset, rotates
        how = rotates, recipe.scope, job.saved.layers if job.saved else ()
        baseline = job.shared.once(key, partial(for_four_bits, baseline, *how))
    job.check.refuse_useless_score()
    draft = planned(baseline, recipe, job.saved, retry=job.task is not None)
    draft = rescaled(draft, baseline.reference, samples, recipe)
    return baseline, calibrated(draft, job.check, driver)
