"""The main job, for one model or many."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantize_cli.cli.actions import api_arguments, checked_reports, refuse_losses
from quantize_cli.cli.config import CHOICES, config_text
from quantize_cli.cli.console import Console
from quantize_cli.cli.outcome import attempt, failure, publish
from quantize_cli.errors import InputError
from quantize_cli.recipe.files import DefaultName, Use, default_output, is_folder, variants_output
from quantize_cli.recipe.keywords import READERS
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.values import suggestion
from quantize_cli.recipe.variants import VARIANTS
from quantize_cli.result import Result
from quantize_cli.support.atomic import check_writable, write_atomically
from quantize_cli.support.ownership import BLANK, make_way, ownership_of, refuse_theirs, sealed

_OTHER_NAME = "Remove it, or give --save-config another name."
_COMMANDS = ("inspect", "compare", "analyze")


def quantize_models(models: Sequence[Path], settings: Mapping[str, Any], console: Console) -> int:
    _refuse_mistyped_command(models[0])
    if "output" in settings and "output_dir" in settings:
        raise InputError("--output names a file and --output-dir a folder. Give only one of them.")
    if "report" in settings:  # Reports may go there, and are written even if the plan is refused.
        _create_output_folder(settings)
    reports = checked_reports(models, settings)
    try:
        outputs = _plan(models, settings, console)
        _create_output_folder(settings)
    except InputError as error:
        refused = failure(error, str(models[0]), console)
        each = [dataclasses.replace(refused, model=str(model)) for model in models]
        return publish(each, console, reports)

    from quantize_cli.api import quantize

    arguments = api_arguments(settings) | {n: settings.get(n) for n in (CHOICES, "variants")}
    # A kept output does not say what its search chose.
    skips = settings.get("skip_existing", False) and "save_config" not in settings
    results: list[Result] = []
    for model, output in outputs.items():
        path = output if "output" in settings else DefaultName(output)
        run = functools.partial(
            quantize, model.as_posix(), output=path, skip_existing=skips, **arguments
        )
        results += attempt(run, str(model), console, named=len(outputs) > 1)
    code = _save_config(settings, results, console) if "save_config" in settings else 0
    return max(code, publish(results, console, reports))


def _save_config(settings: Mapping[str, Any], results: Sequence[Result], console: Console) -> int:
    """Only what was written is saved."""
    written = {str(result.variant): result.choices for result in results if result.status == "ok"}
    if not written:
        return 0
    path, choices = Path(settings["save_config"]), next(iter(written.values()))
    if "variants" in settings:
        settings, choices = {**settings, "variants": tuple(written)}, written
    try:
        make_way(path, _OTHER_NAME)
        text = f"{config_text(settings, choices, path.parent)}\n# checksum: {BLANK}\n"
        write_atomically(path, sealed(text))
    except InputError as error:
        return failure(error, str(path), console).exit_code
    return 0


def _plan(
    models: Sequence[Path], settings: Mapping[str, Any], console: Console
) -> dict[Path, Path]:
    """The output of each model that is to be quantized, after every check that they all share."""
    from quantize_cli.api.jobs import checked_recipe

    options = checked_recipe({name: settings[name] for name in settings if name in READERS}).options
    models = _without_own_outputs(list(dict.fromkeys(models)), console)
    if len(models) > 1 and "output" in settings:
        raise InputError(
            f"--output names one file, but there are {len(models)} models. Use --output-dir."
        )
    if len(models) > 1 and options.stats:
        raise InputError(
            f"--stats holds the statistics of one model, but there are {len(models)}. "
            "Run each with a file of its own."
        )
    outputs = {model: _output_of(model, settings, options) for model in models}
    written = [
        Use(path, f"the output for {model}")
        for model, output in outputs.items()
        for path in _files_of(model, output, settings)
    ]
    if "save_config" in settings:
        if len(models) > 1:
            raise InputError(f"--save-config records one model, but there are {len(models)}.")
        written.append(Use(Path(settings["save_config"]), "the settings to save"))
        check_writable(written[-1].path)
    refuse_losses(written, models, settings)
    if "save_config" in settings:
        refuse_theirs(written[-1].path, ownership_of(written[-1].path), _OTHER_NAME)
    return outputs


def _files_of(model: Path, output: Path, settings: Mapping[str, Any]) -> list[Path]:
    if "variants" not in settings or is_folder(model):
        return [output]
    return [VARIANTS[name].path_of(output) for name in set(settings["variants"])]


def _without_own_outputs(models: Sequence[Path], console: Console) -> Sequence[Path]:
    """`*.onnx`, run again, also matches what the first run wrote."""
    from quantize_cli.emit.provenance import is_own_output

    if len(models) == 1:
        return models
    own = [model for model in models if is_own_output(model)]
    if len(own) == len(models):
        raise InputError(
            f"{', '.join(map(str, own))}: quantize wrote all of these. Give it the float models."
        )
    console.warn(f"{model}: passed over, because quantize wrote it." for model in own)
    return [model for model in models if model not in own]


def _output_of(model: Path, settings: Mapping[str, Any], options: Options) -> Path:
    if "output" in settings:
        written: str = settings["output"]
        if written == "-" or (written.endswith(("/", os.sep)) and not is_folder(model)):
            raise InputError(
                f"--output {written}: expected a file. For a folder, use --output-dir."
            )
        return Path(written)
    beside = variants_output(model) if "variants" in settings else default_output(model, options)
    return Path(settings["output_dir"], beside.name) if "output_dir" in settings else beside


def _create_output_folder(settings: Mapping[str, Any]) -> None:
    folder = Path(settings.get("output_dir", os.curdir))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"{folder}: cannot create the folder ({cause}). Choose another --output-dir."
        ) from error


def _refuse_mistyped_command(first: Path) -> None:
    word = str(first)
    if not word.isalpha() or os.path.exists(first):
        return
    if word in _COMMANDS:
        raise InputError(f"'{word}' must come first, before any option: quantize {word} ...")
    if hint := suggestion(word, _COMMANDS):
        raise InputError(f"{word}: there is no such file or command.{hint}")
