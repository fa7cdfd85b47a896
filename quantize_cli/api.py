"""The Python API, which the command line calls too."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias, Unpack, overload

import onnx

from quantize_cli import pipeline
from quantize_cli.data.sample import DataSource
from quantize_cli.emit.provenance import is_own_output
from quantize_cli.errors import InputError
from quantize_cli.folder.manifest import written_files
from quantize_cli.folder.save import check_output_folder
from quantize_cli.folder.source import FolderSource
from quantize_cli.folder.variants import PLACE
from quantize_cli.graph.load import Source
from quantize_cli.pipeline import Job
from quantize_cli.plan.targets import TARGETS
from quantize_cli.recipe.files import Use, default_output, files_read, variants_output
from quantize_cli.recipe.keywords import Settings, StrPath, make_options
from quantize_cli.recipe.options import Gates, Options
from quantize_cli.recipe.resolve import Recipe, fastest_form, for_loop, loop_defaults, resolve
from quantize_cli.recipe.variants import VARIANTS, variant_options
from quantize_cli.result import Analysis, Result, Size
from quantize_cli.runtime.session import Machine
from quantize_cli.search.saved import read_saved
from quantize_cli.stages.compare import sizes_of
from quantize_cli.stages.inputs import refuse_overwriting
from quantize_cli.stages.load import load_model, workload_for
from quantize_cli.stages.loops import loop_of
from quantize_cli.stages.verify import part_reports
from quantize_cli.support.atomic import check_writable, staging_folder
from quantize_cli.support.scratch import ScratchFile
from quantize_cli.verify.gates import check_agreement, check_measurable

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
        model: The path of a file or an exported folder, or an `onnx.ModelProto`, left as it is.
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
        return _variants(given, data, eval_data, output, each, choices, skip_existing)
    destination = _destination(output, given, recipe.options)
    saved = None if choices is None else read_saved(choices)
    _check_writes(
        destination, given, recipe.options, {**options, "data": data, "eval_data": eval_data}
    )
    job = dataclasses.replace(_job(given, data, eval_data, options), saved=saved)
    check_measurable(job.check, job.recipe)
    if isinstance(destination, Path):
        return (_kept(job, destination) if skip_existing else None) or pipeline.run(
            job, destination
        )
    if destination is not None:
        return _run_into(job, destination)
    result = pipeline.run(job, None)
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
    job = _job(given, data, eval_data, options, compares=True)
    check_measurable(job.check, job.recipe)
    return dataclasses.replace(pipeline.compare(job, candidate), output=candidate.label)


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
    _check_writes(None, given, recipe.options, {**options, "data": data, "eval_data": eval_data})
    job = _job(given, data, eval_data, options)
    check_agreement(job.check)
    return pipeline.analyze(job)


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


def _path_or_proto(model: object) -> Path | onnx.ModelProto:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if isinstance(model, onnx.ModelProto):
        return model
    raise InputError(
        f"The model is of type {type(model).__name__}. Pass a path or an onnx.ModelProto."
    )


def _destination(
    output: StrPath | BinaryIO | None, model: Path | onnx.ModelProto, options: Options
) -> Path | BinaryIO | None:
    if output is None:
        return default_output(model, options) if isinstance(model, Path) else None
    if isinstance(output, str | os.PathLike):
        return Path(output)
    try:
        output.write(b"")
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise InputError(
            f"The output, of type {type(output).__name__}, does not take bytes. "
            "Pass a path, an io.BytesIO, or a file opened with mode 'wb'."
        ) from error
    return output


def _check_writes(
    destination: Path | BinaryIO | None,
    model: Path | onnx.ModelProto,
    options: Options,
    settings: Mapping[str, object],
) -> None:
    written = [Use(path, "a statistics file") for path in options.stats]
    written += [Use(destination, "the output")] if isinstance(destination, Path) else []
    refuse_overwriting(written, [model] if isinstance(model, Path) else [], settings)
    if isinstance(model, Path) and os.path.isdir(model) and destination is not None:
        if not isinstance(destination, Path):
            raise InputError(f"{model}: is a folder, which a file object cannot hold. Pass a path.")
        check_output_folder(destination, model)
    elif isinstance(destination, Path):
        check_writable(destination)
    if len(options.stats) == 1 and not os.path.exists(options.stats[0]):
        check_writable(options.stats[0])


def _job(
    model: Path | onnx.ModelProto,
    data: DataSource | None,
    eval_data: DataSource | None,
    given: Mapping[str, object],
    compares: bool = False,
) -> Job:
    recipe = checked_recipe(given)
    read = files_read({"data": data, "eval_data": eval_data, "labels": given.get("labels")})
    unwanted = [*(use.path for use in read), *recipe.options.stats]
    source = load_model(model, recipe.task.driver is not None, unwanted)
    recipe = _recipe_for(source, given)
    if compares:
        reading = dataclasses.replace(recipe.data, compares=True, scores_search=False)
        recipe = dataclasses.replace(recipe, data=reading)
    samples, driver, setup, task = workload_for(
        source, data, eval_data, recipe, _machine(recipe.options)
    )
    return Job(source, samples, recipe, driver, setup, task)


def _recipe_for(source: Source, given: Mapping[str, object]) -> Recipe:
    recipe = checked_recipe(given)
    if recipe.task.driver is not None or not (loop := loop_of(source)):
        return recipe
    named = {name: value for name, value in given.items() if value is not None}
    recipe = checked_recipe(loop_defaults(recipe.options, loop == "causal") | named)
    return for_loop(recipe, loop == "causal")


def _variants(
    model: Path | onnx.ModelProto,
    data: DataSource | None,
    eval_data: DataSource | None,
    output: StrPath | BinaryIO | None,
    each: Mapping[str, Mapping[str, object]],
    choices: Mapping[str, object] | None,
    skip_existing: bool,
) -> list[Result]:
    output = variants_output(model) if output is None and isinstance(model, Path) else output
    if not isinstance(output, str | os.PathLike):
        raise InputError("variants are several files, which need a path as output.")
    output, is_folder = Path(output), isinstance(model, Path) and os.path.isdir(model)
    each = {
        n: {**x, "form": x.get("form") or fastest_form(make_options(x))} for n, x in each.items()
    }
    saved = {name: None if choices is None else read_saved(choices.get(name)) for name in each}
    for name, given in each.items():
        path = output if is_folder else VARIANTS[name].path_of(output)
        settings = {**given, "data": data, "eval_data": eval_data}
        _check_writes(path, model, checked_recipe(given).options, settings)
        if path.is_file() and not is_own_output(path):
            raise InputError(
                f"{path}: is a file that quantize did not write, so it is not replaced. "
                "Choose another place with --output-dir, or remove it."
            )
    first = _job(model, data, eval_data, next(iter(each.values())))
    jobs = {
        name: dataclasses.replace(first, recipe=_recipe_for(first.source, given), saved=saved[name])
        for name, given in each.items()
    }
    for job in jobs.values():
        check_measurable(job.check, job.recipe)
    kept = [_kept_variant(job, name, output) for name, job in jobs.items() if skip_existing]
    return list(filter(None, kept)) if kept and all(kept) else pipeline.run_variants(jobs, output)


def _kept_variant(job: Job, name: str, output: Path) -> Result | None:
    renamed = VARIANTS[name].path_of
    if not isinstance(job.source, FolderSource):
        result = _kept(job, renamed(output))
    else:
        files = {n: PLACE / renamed(part.file).name for n, part in job.source.parts.items()}
        result = _kept(job, output, files)
    return result and dataclasses.replace(result, variant=name)


def _kept(job: Job, output: Path, files: Mapping[str, Path] | None = None) -> Result | None:
    """The result for an existing output that needs no remaking, or else None."""
    try:
        existing = load_model(output, job.recipe.task.driver is not None, files=files)
    except InputError:
        return None
    if not job.record().items() <= existing.model.metadata_props.items():
        return None
    if not all((output / file).exists() for file in written_files(output) or ()):
        return None
    if job.recipe.gates == Gates():
        size = Size(job.source.size, existing.size)
        target = job.recipe.format.target.name
        result = Result(
            status="ok",
            model=job.source.label,
            target=target,
            size=size,
            parts=part_reports(job.source, sizes_of(existing)),
        )
    else:
        # The file may never have been held to these gates, or not on this evaluation data.
        result = pipeline.compare(job, existing)
    if result.status != "ok":
        return None
    return dataclasses.replace(result, status="skipped", output=str(output))


def _run_into(job: Job, file: BinaryIO) -> Result:
    with staging_folder(ScratchFile(".onnx").path) as folder:
        path = folder / "model.onnx"
        result = pipeline.run(job, path)
        if len(os.listdir(folder)) > 1:
            raise InputError(
                f"{job.source.label}: the result needs external data, which a file object "
                "cannot hold. Pass a path as output."
            )
        if result.status == "ok":
            with path.open("rb") as written:
                shutil.copyfileobj(written, file)
    return dataclasses.replace(result, output=None)
