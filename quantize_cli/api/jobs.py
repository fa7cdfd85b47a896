"""From a caller's arguments to the `Job` that the pipeline runs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import onnx

from quantize_cli.data.sample import DataSource
from quantize_cli.errors import InputError
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.edit import weight_count
from quantize_cli.graph.load import Source
from quantize_cli.job import Job
from quantize_cli.plan.targets import TARGETS
from quantize_cli.recipe.files import files_read
from quantize_cli.recipe.keywords import make_options
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import Recipe, fastest_form, for_loop, for_variants, resolve
from quantize_cli.runtime.session import Machine
from quantize_cli.stages.load import load_model, workload_for
from quantize_cli.stages.loops import loop_of
from quantize_cli.stages.resume import DiskNeed

_WEIGHTS_TIMES_SAMPLES = 6.4e10  # For a loop. About a minute of calibration on two cores.
_LEAST_SAMPLES = 48  # Fewer texts do not give rounding the rows that it wants.


def checked_recipe(given: Mapping[str, object]) -> Recipe:
    """After every check that needs neither the model nor the data."""
    recipe = resolve(make_options(given))
    _machine(recipe.options)
    return recipe


def _machine(options: Options) -> Machine:
    machine = Machine.choose(options.provider, options.threads)
    if machine.device and TARGETS[options.target].provider != machine.device:
        raise InputError(
            f"--provider {options.provider} runs only files for --target qnn. Add that."
        )
    return machine


def job_for(
    model: Path | onnx.ModelProto,
    data: DataSource | None,
    eval_data: DataSource | None,
    given: Mapping[str, object],
    compares: bool = False,
) -> Job:
    recipe = checked_recipe(given)
    read = files_read({"data": data, "eval_data": eval_data, "labels": given.get("labels")})
    unwanted = [*(use.path for use in read), *recipe.options.stats]
    revision, has_driver = recipe.options.revision, recipe.task.driver is not None
    source = load_model(model, has_driver, unwanted, revision=revision, disk=DiskNeed())
    recipe = recipe_for(source, given)
    if compares:
        reading = dataclasses.replace(recipe.data, compares=True, scores_search=False)
        recipe = dataclasses.replace(recipe, data=reading)
    samples, driver, setup, task = workload_for(
        source, data, eval_data, recipe, _machine(recipe.options)
    )
    if isinstance(source, FolderSource):
        source = source.without(samples.files)
    return Job(source, samples, recipe, driver, setup, task)


def recipe_for(source: Source, given: Mapping[str, object], is_variant: bool = False) -> Recipe:
    adapted = for_variants if is_variant else lambda recipe: recipe
    recipe = adapted(checked_recipe(given))
    if recipe.task.driver is not None or not (kind := loop_of(source)):
        return recipe
    named = {name: value for name, value in given.items() if value is not None}
    # The larger the model, the dearer each sample.
    affordable = min(_WEIGHTS_TIMES_SAMPLES / weight_count(source.model) / kind.loop.samples, 1)
    samples = max(round(affordable * kind.loop.samples), _LEAST_SAMPLES)
    defaults = {"form": fastest_form(recipe.options), "samples": samples}
    recipe, (verdict, ranking) = adapted(checked_recipe(defaults | named)), kind.loop.trial_samples
    return for_loop(recipe, (verdict, max(round(affordable * ranking), 2)))
