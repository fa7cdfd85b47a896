"""What `inspect`, `compare` and `analyze` do, and the steps that they share with the main job."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantize_cli.cli.console import Console
from quantize_cli.cli.outcome import attempt, publish
from quantize_cli.recipe.files import Use, beside
from quantize_cli.recipe.keywords import READERS, make_options


def show_model(models: Sequence[Path], settings: Mapping[str, Any], console: Console) -> int:
    options = make_options(api_arguments(settings))

    from quantize_cli.audit.inspection import inspect_model
    from quantize_cli.report.inspection import inspection_json, inspection_text
    from quantize_cli.runtime.session import Machine
    from quantize_cli.stages.load import load_model

    target = options.target if "target" in settings else None
    with console.working():
        machine = Machine.choose(options.provider)
        inspection = inspect_model(
            load_model(models[0], revision=options.revision), machine, target
        )
    console.show(inspection_json(inspection) if console.json else inspection_text(inspection))
    return inspection.exit_code


def compare_models(models: Sequence[Path], settings: Mapping[str, Any], console: Console) -> int:
    reports = checked_reports(models, settings)

    from quantize_cli.api import compare

    work = functools.partial(compare, *map(Path.as_posix, models), **api_arguments(settings))
    return publish(attempt(work, str(models[0]), console), console, reports)


def analyze_model(models: Sequence[Path], settings: Mapping[str, Any], console: Console) -> int:
    from quantize_cli.api import analyze
    from quantize_cli.cli import overrides_file
    from quantize_cli.errors import printable
    from quantize_cli.report.analysis import analysis_json, analysis_text

    model = models[0]
    output = Path(settings.get("output", beside(model, "overrides.toml")))
    written = [Use(output, "the overrides file to write")]
    refuse_losses(written, models, settings, *_statistics(settings))
    overrides_file.check(output)
    with console.working():
        analysis = analyze(model.as_posix(), **api_arguments(settings))
    overrides_file.write(output, analysis.overrides)
    console.warn(analysis.warnings)
    if console.json:
        console.show(analysis_json(analysis))
    elif not console.quiet:
        ranking = analysis_text(analysis, verbose=console.verbose)
        console.show(f"{ranking}\n\nWrote {printable(str(output))}, for --overrides.")
    return 0


def api_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if name in READERS or name in ("data", "eval_data")
    }


def refuse_losses(
    written: Sequence[Use], models: Sequence[Path], settings: Mapping[str, Any], *others: Use
) -> None:
    from quantize_cli.stages.inputs import refuse_overwriting

    config = [Use(Path(settings["config"]), "the settings file")] if "config" in settings else []
    refuse_overwriting(written, models, settings, *config, *others)


def checked_reports(models: Sequence[Path], settings: Mapping[str, Any]) -> list[Path]:
    """The reports to write, each known to be writable and to destroy nothing."""
    from quantize_cli.report.files import check_report_path

    reports = list(dict.fromkeys(map(Path, settings.get("report", ()))))
    roles = {"output": "the output", "save_config": "the settings to save"}
    output = [Use(Path(settings[name]), role) for name, role in roles.items() if name in settings]
    written = [Use(path, "a report") for path in reports]
    if written:
        refuse_losses(written, models, settings, *_statistics(settings), *output)
    for path in reports:
        check_report_path(path)
    return reports


def _statistics(settings: Mapping[str, Any]) -> list[Use]:
    return [Use(Path(path), "a statistics file") for path in settings.get("stats", ())]
