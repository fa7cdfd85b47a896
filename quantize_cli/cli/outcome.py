"""How every run ends: failures become results, and results become reports and an exit code."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click

from quantize_cli.cli import signals
from quantize_cli.cli.console import Console
from quantize_cli.errors import InputError, QuantizeError, printable
from quantize_cli.result import Result


def failure(error: Exception, model: str, console: Console, *, named: bool = False) -> Result:
    """Say what went wrong, once, and give the result that records it."""
    signals.raise_if_stopped()
    console.trace(error)
    message = _message(error, console)
    console.error(_about(model, message) if named else message)
    bad_input = isinstance(error, InputError | click.UsageError)
    return Result(status="bad_input" if bad_input else "fault", model=model, error=message)


def attempt(
    work: Callable[[], Result | list[Result]], model: str, console: Console, *, named: bool = False
) -> list[Result]:
    """Do the work and tell its warnings and errors; with `named`, each names the model."""
    try:
        with console.working():
            found = work()
    except Exception as error:
        return [failure(error, model, console, named=named)]
    results = found if isinstance(found, list) else [found]
    for result in results:
        label = " ".join(filter(None, [model * named, result.variant]))
        console.warn(_about(label, warning) for warning in result.warnings)
        for problem in _problems(result):
            console.error(_about(label, problem))
    return results


def publish(results: Sequence[Result], console: Console, reports: Iterable[Path] = ()) -> int:
    from quantize_cli.report.as_json import render_json
    from quantize_cli.report.files import write_report
    from quantize_cli.report.text import render_text

    code = max(result.exit_code for result in results)
    for path in reports:
        try:
            write_report(path, results)
        except Exception as error:
            code = max(code, failure(error, str(path), console).exit_code)
    if console.json:
        console.show(render_json(results))
    elif not console.quiet and any(result.exit_code < 2 for result in results):
        console.show(render_text(results, color=console.color, verbose=console.verbose))
    return code


def _problems(result: Result) -> list[str]:
    missed = [
        f"--{gate.name} {gate.outcome}: {printable(gate.message)}"
        for gate in result.gates
        if not gate.passed
    ]
    if result.error:
        return [*missed, printable(result.error)]
    if result.status == "nothing_quantized":
        return [f"{result.model}: nothing could be quantized, so nothing was written."]
    return missed


def _message(error: Exception, console: Console) -> str:
    if isinstance(error, QuantizeError):
        return str(error)
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "quantize"
        return f"{printable(error.format_message())} See '{command} --help'."
    if isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime":
        return (
            "No build of onnxruntime is installed. Install one, as with `pip install onnxruntime`."
        )
    if isinstance(error, MemoryError):
        return "Out of memory. Free some, or lower --batch-size, --threads or --input-shape."
    advice = "" if console.verbose else " Run again with -v for the traceback."
    return f"A fault in quantize: {type(error).__name__}: {printable(str(error))}.{advice}"


def _about(model: str, message: str) -> str:
    return message if message.startswith(model) else f"{printable(model)}: {message}"
