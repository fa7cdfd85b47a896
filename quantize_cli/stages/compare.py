"""`quantize compare`: any tool's output, measured as our own is."""

from dataclasses import replace

from quantize_cli.audit.inspection import inspect_model
from quantize_cli.errors import InputError
from quantize_cli.graph.edit import input_specs, name_of
from quantize_cli.graph.load import Source
from quantize_cli.result import Result
from quantize_cli.runtime.session import RunError
from quantize_cli.verify.check import Check


def compared(check: Check, other: Source) -> Result:
    _check_interface(check.source, other)
    _ = check.judge  # First, so that a bad sample is not blamed on the other model.
    try:
        answers, speeds = check.answers(other.model, check.arithmetic), check.speeds(other.model)
    except RunError as error:
        raise InputError(
            f"{other.label} does not run in onnxruntime: {error} Quantize the model again."
        ) from error
    result = check.result(answers, other.size, speeds)
    return replace(
        result,
        output=other.label,
        layers=inspect_model(other, check.driver.machine, None).layer_reports,
        notes=(*check.samples.notes, *result.notes),
        warnings=(*check.samples.warnings, *result.warnings),
    )


def _check_interface(source: Source, other: Source) -> None:
    inputs = [sorted(spec.name for spec in input_specs(x.model)) for x in (source, other)]
    outputs = [sorted(map(name_of, x.model.graph.outputs)) for x in (source, other)]
    for what, (ours, theirs) in (("inputs", inputs), ("outputs", outputs)):
        if not set(ours) <= set(theirs) or (what == "inputs" and ours != theirs):
            raise InputError(
                f"its {what} ({', '.join(ours)}) are not those of {other.label} "
                f"({', '.join(theirs)}). Compare a model with one that was made from it."
            )
