"""Where a result goes, and whether what is already there will do."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import onnx

from quantize_cli.api.runs import run_all, run_comparison
from quantize_cli.errors import InputError
from quantize_cli.folder.manifest import written_files
from quantize_cli.folder.save import check_output_folder
from quantize_cli.job import Job
from quantize_cli.recipe.files import Use, default_output, is_folder
from quantize_cli.recipe.keywords import StrPath
from quantize_cli.recipe.options import Gates, Options
from quantize_cli.result import Result, Size
from quantize_cli.stages.compare import sizes_of
from quantize_cli.stages.inputs import refuse_overwriting
from quantize_cli.stages.load import load_model
from quantize_cli.stages.verify import part_reports
from quantize_cli.support.atomic import check_writable, staging_folder
from quantize_cli.support.scratch import ScratchFile


def destination_of(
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


def check_writes(
    destination: Path | BinaryIO | None,
    model: Path | onnx.ModelProto,
    options: Options,
    settings: Mapping[str, object],
) -> None:
    if isinstance(model, Path) and not (os.path.lexists(model) or is_folder(model)):
        return  # Reading the model will say so, which is the better message.
    written = [Use(path, "a statistics file") for path in options.stats]
    written += [Use(destination, "the output")] if isinstance(destination, Path) else []
    refuse_overwriting(written, [model] if isinstance(model, Path) else [], settings)
    if isinstance(model, Path) and is_folder(model) and destination is not None:
        if not isinstance(destination, Path):
            raise InputError(f"{model}: is a folder, which a file object cannot hold. Pass a path.")
        check_output_folder(destination, model)
    elif isinstance(destination, Path):
        check_writable(destination)
    if len(options.stats) == 1 and not os.path.exists(options.stats[0]):
        check_writable(options.stats[0])


def kept_result(job: Job, output: Path, files: Mapping[str, Path] | None = None) -> Result | None:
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
        result = run_comparison(job, existing)
    if result.status != "ok":
        return None
    job.check.checkpoint.clear()
    return dataclasses.replace(result, status="skipped", output=str(output))


def run_into(job: Job, file: BinaryIO) -> Result:
    with staging_folder(ScratchFile(".onnx").path) as folder:
        path = folder / "model.onnx"
        (result,) = run_all([job], path, is_named=True)
        if len(os.listdir(folder)) > 1:
            raise InputError(
                f"{job.source.label}: the result needs external data, which a file object "
                "cannot hold. Pass a path as output."
            )
        if result.status == "ok":
            with path.open("rb") as written:
                shutil.copyfileobj(written, file)
    return dataclasses.replace(result, output=None)
