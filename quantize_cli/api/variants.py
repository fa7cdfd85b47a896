"""A job and an output for each of `--variants`."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import onnx

from quantize_cli.api.jobs import checked_recipe, job_for, recipe_for
from quantize_cli.api.outputs import check_writes, kept_result
from quantize_cli.api.runs import run_all
from quantize_cli.data.sample import DataSource
from quantize_cli.errors import InputError
from quantize_cli.folder.source import FolderSource
from quantize_cli.job import Job
from quantize_cli.recipe.files import is_folder, variants_output
from quantize_cli.recipe.keywords import StrPath, make_options
from quantize_cli.recipe.resolve import fastest_form
from quantize_cli.recipe.variants import VARIANTS, place_of
from quantize_cli.result import Result
from quantize_cli.search.saved import read_saved


def quantize_variants(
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
    output, is_shared = Path(output), isinstance(model, Path) and is_folder(model)
    each = {
        n: {**x, "form": x.get("form") or fastest_form(make_options(x))} for n, x in each.items()
    }
    saved = {name: None if choices is None else read_saved(choices.get(name)) for name in each}
    for name, given in each.items():
        path = output if is_shared else VARIANTS[name].path_of(output)
        settings = {**given, "data": data, "eval_data": eval_data}
        check_writes(path, model, checked_recipe(given).options, settings)
    first = job_for(model, data, eval_data, next(iter(each.values())))
    recipes = {name: recipe_for(first.source, given, True) for name, given in each.items()}
    jobs = {
        n: dataclasses.replace(first, recipe=x, saved=saved[n], variant=n)
        for n, x in recipes.items()
    }
    for job in jobs.values():
        job.check.refuse_unmeasurable()
    kept = [_kept_variant(job, name, output) for name, job in jobs.items() if skip_existing]
    if kept and all(kept):
        return list(filter(None, kept))
    return run_all(list(jobs.values()), output)


def _kept_variant(job: Job, name: str, output: Path) -> Result | None:
    if not isinstance(job.source, FolderSource):
        result = kept_result(job, VARIANTS[name].path_of(output))
    else:
        files = {n: place_of(part.file, name) for n, part in job.source.parts.items()}
        result = kept_result(job, output, files)
    return result and dataclasses.replace(result, variant=name)
