"""`quantize compare`: any tool's output, measured as our own is."""

from dataclasses import replace

from quantize_cli.audit.inspection import inspect_model
from quantize_cli.drivers.generation import Generation
from quantize_cli.errors import InputError
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.edit import input_specs, name_of
from quantize_cli.graph.load import Source
from quantize_cli.graph.rounded import computes_in_half
from quantize_cli.result import Result
from quantize_cli.runtime.session import RunError
from quantize_cli.stages.loops import loop_of
from quantize_cli.stages.verify import part_reports
from quantize_cli.verify.check import Check
from quantize_cli.verify.shortfalls import with_verdict


def compared(check: Check, other: Source) -> Result:
    _check_interface(check, other)
    _ = check.trials.judge  # First, so that a bad sample is not blamed on the other model.
    if computes_in_half(other.model) and not computes_in_half(check.source.model):
        halved = replace(check.format, half=True)
        check = replace(check, recipe=replace(check.recipe, format=halved))
    try:
        speeds = check.speeds(check.source.model, other.model)
        result = check.result(other.model, other.size, speeds)
    except RunError as error:
        raise InputError(
            f"{other.label} does not run in onnxruntime: {error} Quantize the model again."
        ) from error
    result = replace(
        result,
        output=other.label,
        parts=part_reports(check.source, sizes_of(other)),
        layers=inspect_model(other, check.driver.machine, None).layer_reports,
        notes=(*check.samples.notes, *result.notes),
        warnings=(*check.samples.warnings, *result.warnings),
    )
    return with_verdict(result, other.model, [], check)


def sizes_of(source: Source) -> dict[str, int]:
    parts = source.parts if isinstance(source, FolderSource) else {}
    return {stem: part.size for stem, part in parts.items()}


def _check_interface(check: Check, other: Source) -> None:
    source = check.source
    if isinstance(check.driver, Generation):  # The loop fills whatever each takes.
        if loop_of(other) is not type(check.driver):
            raise InputError(
                f"it is a folder with a generation loop, and {other.label} has no such loop. "
                "Compare it with a folder that was made from the same model."
            )
        return
    inputs = [sorted(spec.name for spec in input_specs(x.model)) for x in (source, other)]
    outputs = [sorted(map(name_of, x.model.graph.outputs)) for x in (source, other)]
    for what, (ours, theirs) in (("inputs", inputs), ("outputs", outputs)):
        if not set(ours) <= set(theirs) or (what == "inputs" and ours != theirs):
            raise InputError(
                f"its {what} ({', '.join(ours)}) are not those of {other.label} "
                f"({', '.join(theirs)}). Compare a model with one that was made from it."
            )
