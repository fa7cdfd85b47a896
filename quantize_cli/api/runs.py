"""Runs the pipeline, once for each variant, and gives its results a place and a time."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from quantize_cli import pipeline
from quantize_cli.errors import QuantizeError, printable
from quantize_cli.graph.load import Source
from quantize_cli.job import Job
from quantize_cli.result import Result
from quantize_cli.stages.write import destination_for


def run_all(jobs: Sequence[Job], output: Path | None, is_named: bool = False) -> list[Result]:
    """The jobs differ only in their formats. `output` is a folder's, or the files' common name.

    Unless the user named that very file, it must be this tool's own, and unchanged.
    """
    source, recipe, results = jobs[0].source, jobs[0].recipe, []
    for_web = recipe.format.target.for_transformers_js and recipe.task.driver is None
    variants = [job.variant for job in jobs]
    with (
        destination_for(source, output, variants, is_named, for_web) as destination,
        naming(source),
    ):
        for job in jobs:
            started = time.perf_counter()
            result = pipeline.run(job, destination)
            results.append(
                replace(result, variant=job.variant, seconds=time.perf_counter() - started)
            )
        if written := [index for index, result in enumerate(results) if result.status == "ok"]:
            last = results[written[-1]]
            results[written[-1]] = replace(last, notes=(*last.notes, *destination.finish()))
    jobs[0].check.checkpoint.clear()
    return results


def run_comparison(job: Job, other: Source) -> Result:
    started = time.perf_counter()
    with naming(job.source):
        result = pipeline.compare(job, other)
    job.check.checkpoint.clear()
    return replace(result, seconds=time.perf_counter() - started)


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    """Make every error name the model."""
    try:
        yield
    except QuantizeError as error:
        if not str(error).startswith(source.label):
            error.args = (f"{printable(source.label)}: {error}",)
        raise
