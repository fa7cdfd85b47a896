"""The Python API, which the command line calls too."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias, Unpack, overload

import onnx

from quantize_cli import pipeline
from quantize_cli.api.jobs import checked_recipe, job_for
from quantize_cli.api.outputs import check_writes, destination_of, kept_result, run_into
from quantize_cli.api.runs import naming, run_all, run_comparison
from quantize_cli.api.variants import quantize_variants
from quantize_cli.data.sample import DataSource
from quantize_cli.errors import InputError
from quantize_cli.recipe.files import DefaultName, model_path
from quantize_cli.recipe.keywords import Settings, StrPath
from quantize_cli.recipe.variants import variant_options
from quantize_cli.result import Analysis, Result
from quantize_cli.search.saved import read_saved
from quantize_cli.stages.load import load_model

Model: TypeAlias = StrPath | onnx.ModelProto


@overload
def quantize(
    model: Model,
    data: DataSource | None = None,
    *,
    output: StrPath | BinaryIO | None = None,
    eval_data: DataSource | None = None,
    skip_existing: bool = False,
    choices: Mapping[str, object] | None = None,
    variants: None = None,
    **options: Unpack[Settings],
) -> Result: ...
@overload
def quantize(
    model: Model,
    data: DataSource | None = None,
    *,
    output: StrPath | None = None,
    eval_data: DataSource | None = None,
    skip_existing: bool = False,
    choices: Mapping[str, object] | None = None,
    variants: str | Sequence[str],
    **options: Unpack[Settings],
) -> list[Result]: ...
def quantize(
    model: Model,
    data: DataSource | None = None,
    *,
    output: StrPath | BinaryIO | None = None,
    eval_data: DataSource | None = None,
    skip_existing: bool = False,
    choices: Mapping[str, object] | None = None,
    variants: str | Sequence[str] | None = None,
    **options: Unpack[Settings],
) -> Result | list[Result]:
    """Quantize a model, check the result, and write it if it passes.

    Args:
        model: The path of a file or a folder, a Hugging Face name as a string, or an
            `onnx.ModelProto`, which is left as it is.
        data: Calibration samples: whatever `--data` takes, arrays, an iterable of feeds, or an
            onnxruntime `CalibrationDataReader`. By default, those in `calibration_data/`.
        output: A path or a binary file object. By default `<stem>.int8.onnx` or `<folder>.int8`,
            beside the model. A model in memory is then measured but not written.
        eval_data: Samples for the check, instead of some held out of `data`.
        skip_existing: Keep an output that was made from the same model, data and options.
        choices: An earlier result's `choices`, to use with no search. With `variants`, by variant.
        variants: Several formats to write from one calibration. A list of results is returned.
        **options: Any option of the command line, with underscores: `min_sqnr=25`.

    Returns:
        What was measured. Its status is "ok", "skipped", "gate_missed" or "nothing_quantized",
        and only with "ok" has anything been written.

    Raises:
        InputError: The model, the data, the output or an option cannot be used.
        ToolError: A fault in the tool, such as a result that does not run.
    """
    recipe = checked_recipe(options)
    given = _path_or_proto(model)
    if variants is not None:
        each = variant_options(variants, options)
        return quantize_variants(given, data, eval_data, output, each, choices, skip_existing)
    destination = destination_of(output, given, recipe.options)
    saved = None if choices is None else read_saved(choices)
    check_writes(
        destination, given, recipe.options, {**options, "data": data, "eval_data": eval_data}
    )
    job = dataclasses.replace(job_for(given, data, eval_data, options), saved=saved)
    job.check.refuse_unmeasurable()
    if isinstance(destination, Path):
        is_named = not (output is None or isinstance(output, DefaultName))
        kept = kept_result(job, destination) if skip_existing else None
        return kept or run_all([job], destination, is_named)[0]
    if destination is not None:
        return run_into(job, destination)
    (result,) = run_all([job], None)
    unwritten = "Nothing was written: pass output= a path or a binary file object."
    return dataclasses.replace(result, warnings=(unwritten, *result.warnings))


def compare(
    model: Model,
    other: Model,
    data: DataSource | None = None,
    *,
    eval_data: DataSource | None = None,
    **options: Unpack[Settings],
) -> Result:
    """Measure `other`, from any tool, against the float `model`, and hold it to the gates.

    The arguments and errors are those of `quantize`. The status is "ok" or "gate_missed".
    """
    has_driver = checked_recipe(options).task.driver is not None
    given, candidate = _path_or_proto(model), load_model(_path_or_proto(other), has_driver)
    job = job_for(given, data, eval_data, options, compares=True)
    job.check.refuse_unmeasurable()
    return dataclasses.replace(run_comparison(job, candidate), output=candidate.label)


def analyze(
    model: Model,
    data: DataSource | None = None,
    *,
    eval_data: DataSource | None = None,
    **options: Unpack[Settings],
) -> Analysis:
    """Rank the layers by their sensitivity to quantization, worst first.

    The arguments and errors are those of `quantize`.
    """
    recipe = checked_recipe(options)
    given = _path_or_proto(model)
    check_writes(None, given, recipe.options, {**options, "data": data, "eval_data": eval_data})
    job = job_for(given, data, eval_data, options)
    job.check.refuse_unmeasurable()
    with naming(job.source):
        analysis = pipeline.analyze(job)
    job.check.checkpoint.clear()
    return analysis


def _path_or_proto(model: object) -> Path | onnx.ModelProto:
    if isinstance(model, str | os.PathLike):
        return model_path(model)
    if isinstance(model, onnx.ModelProto):
        return model
    raise InputError(
        f"The model is of type {type(model).__name__}. Pass a path or an onnx.ModelProto."
    )
