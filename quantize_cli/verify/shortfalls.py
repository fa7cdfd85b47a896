"""Which of smaller, faster and right a result did not achieve, and a warning for each."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from quantize_cli.audit.coverage import Coverage, coverage_of
from quantize_cli.plan.operators import WEIGHTED
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.targets import Format
from quantize_cli.recipe.options import Gates
from quantize_cli.recipe.resolve import Recipe, idle_options
from quantize_cli.result import Agreement, Gate, LayerReport, Result
from quantize_cli.tasks.task import Task
from quantize_cli.verdict.requirement import Requirement
from quantize_cli.verify.check import Check
from quantize_cli.verify.gates import apply_gates, judged
from quantize_cli.verify.idle_inputs import Doubt, idle_input_doubts

SMALLER, _FASTER = 1.2, 1.05
"""Less is not worth a new file, and for speed it is also within the noise between machines."""
_ENOUGH_QUANTIZED = 0.8  # With fewer of its weights in 8 bits, a model is under 2.5x smaller.
_INNER = re.compile("present|past|cache|attention|hidden", re.IGNORECASE)
"""Outputs that only show a model's inner workings."""
_SMALLER_STILL = "--weights int4 halves the dense layers again. For onnxruntime, add --form ort."
_SCORED_ONLY = (
    "The score judges this pruning, in place of the floor. Many answers differ from the float "
    "model's, and more will on data of another kind."
)
_BLOCKED_LAYOUT = "com.microsoft.nchwc"


def with_verdict(result: Result, model: ir.Model, doubts: Sequence[Doubt], check: Check) -> Result:
    recipe, coverage = check.recipe, coverage_of(model, check.source.model)
    doubts = (*doubts, *idle_input_doubts(check.samples, check.source.model))
    promises = {"right": [doubt.warning for doubt in doubts]}
    others: Iterable[str] = ()
    if recipe.format.simulated_bits is None:  # Such a file is for study, and promises nothing.
        result = _with_floor(result, recipe)
        accuracy = (
            _by_task(result, check.task, recipe.gates)
            if check.task
            else _accuracy(result, recipe.gates)
        )
        promises = {
            "smaller": list(_size(result)),
            "faster": list(_speed(result, recipe)),
            "right": [*accuracy, *promises["right"]],
        }
        others = [*_float_weights(coverage), *_float_kernels(result.layers, recipe.format)]
        result = replace(result, unmet=tuple(filter(promises.get, promises)))
    most, size = recipe.gates.max_size, result.size
    if size and most and size.quantized_bytes > most and recipe.format.precision.weight_bits == 8:
        result = replace(result, notes=(_SMALLER_STILL, *result.notes))
    warnings = (
        *idle_options(recipe),
        *result.warnings,
        *itertools.chain(*promises.values()),
        *others,
    )
    result = replace(result, warnings=warnings, quantized_share=coverage.share)
    unproven = next(filter(None, (doubt.against_gates for doubt in doubts)), None)
    return apply_gates(result, recipe.gates, unproven)


def _with_floor(result: Result, recipe: Recipe) -> Result:
    """What a given share or --max-drop loses was asked for, and the score shows if it matters."""
    is_asked = recipe.gates.max_drop is not None or {*recipe.pruning.shares.values()} != {"auto"}
    found, fmt = result.agreement, recipe.format
    if not result.outputs or (result.pruning and result.task and is_asked):
        notes = (_SCORED_ONLY,) * bool(found and found.percent < found.floor)
        return replace(result, notes=(*notes, *result.notes))
    wanted = Requirement(
        *(("min-agreement", found.floor) if found else ("min-sqnr", recipe.gates.floor_db))
    )
    floor, notes = judged(result, wanted), result.notes
    if math.isnan(floor.measured) or _seems_held(floor, found):
        by = f" by the answers' margins, which point to {found.expected:.1f}%" if found else ""
        held = "The floor seems held" + by * (floor.measured < floor.limit)
        note = f"{held}, but about {floor.needed or 0:,} checked samples would tell."
        return replace(result, floor=floor, notes=(note, *notes) if floor.needed else notes)
    steps = (
        (result.output, None),  # Another tool's file.
        (
            result.pruning and recipe.pruning.is_auto and recipe.gates.min_speedup,
            "ask for less speed",
        ),
        (result.pruning, "prune less"),
        (not recipe.effort.searches, "leave out --effort fast"),
        (
            fmt.precision.weight_bits < 8,
            f"use 8-bit weights, or raise more layers with --{wanted.name} {wanted.limit:g}",
        ),
        (floor.outcome == "undecided", f"give more samples, and --{wanted.name} {wanted.limit:g}"),
        ("float16" not in fmt.target.formats, "try --effort max"),
        (
            True,
            "use --weights float16" if fmt.precision.weight_bits < 16 else "keep the float model",
        ),
    )
    return replace(result, floor=floor, next_step=next(step for applies, step in steps if applies))


def _seems_held(floor: Gate, found: Agreement | None) -> bool:
    """Among a few answers, one or two more than the floor allows may change by chance."""
    expected = [found.expected] if found and floor.outcome == "undecided" else []
    return any(map(Requirement(floor.name, floor.limit).allows, (floor.measured, *expected)))


def _size(result: Result) -> Iterator[str]:
    if result.size is not None and round(result.size.ratio, 2) < 1:
        yield f"The result is {1 / result.size.ratio:.2f}x larger than the float model."
    elif result.size is not None and result.size.ratio < SMALLER:
        yield f"The result is hardly smaller than the float model: {result.size.ratio:.2f}x."


def _float_weights(coverage: Coverage) -> Iterator[str]:
    if coverage.share is None or coverage.share >= _ENOUGH_QUANTIZED:
        return
    ((operator, _),) = coverage.in_float.most_common(1)
    warning = f"{1 - coverage.share:.0%} of the weights stay in float, mostly in {operator} nodes."
    if operator.startswith(_BLOCKED_LAYOUT):
        warning += (
            " onnxruntime laid those out for one processor when it saved this optimized model. "
            "Quantize the original export instead."
        )
    yield warning


def _speed(result: Result, recipe: Recipe) -> Iterator[str]:
    speed, precision = result.speed, recipe.format.precision
    if speed is None or round(speed.speedup, 2) >= _FASTER:
        return
    layers = [layer for layer in result.layers if WEIGHTED[layer.op_type].family != "table"]
    integer = sum(layer.integer_kernel for layer in layers)
    cause = f" {integer} of its {len(layers)} weighted layers compute in integers."
    if integer and precision.static_bits == 8 and not recipe.strategy.tune:
        cause += " --tune keeps integers only where they win."
    cause = cause if any(layer.kernel for layer in result.layers) else ""
    if precision.weight_bits < 8 and not recipe.format.own_operators:
        cause += " In onnxruntime, --form ort gives 4-bit weights a kernel of their own."
    if recipe.format.half:
        cause = " This CPU has few float16 kernels: the format is for a GPU."
    if speed.high < 1 and speed.speedup < 2 - _FASTER:
        yield f"The result is slower than float: {speed.speedup:.2f}x its speed.{cause}"
    elif not precision.stores_only:  # Whoever asks only for storage expects float's speed.
        yield f"The result is no faster than float: {speed.speedup:.2f}x its speed.{cause}"


def _accuracy(result: Result, gates: Gates) -> Iterator[str]:
    if not result.outputs:
        yield "Accuracy was not measured, which needs real samples. Give some with --data."
    for kind in dict.fromkeys(filter(None, (output.no_evidence for output in result.outputs))):
        names = [f"'{output.name}'" for output in result.outputs if output.no_evidence == kind]
        subject = (
            f"Output {names[0]} is" if len(names) == 1 else f"Outputs {', '.join(names[:4])} are"
        )
        yield (
            f"{subject} {kind} on every sample in the float model, so there is no evidence that "
            "the result is right. Check the preprocessing, and give samples on which it responds."
        )
    measured = [output for output in result.outputs if output.sqnr_db < gates.floor_db]
    if not measured or (result.pruning and result.task and gates.min_sqnr is None):
        return  # What pruning loses was asked for, and the task score shows whether it matters.
    worst = min(measured, key=lambda output: output.sqnr_db)
    part = "" if worst.judged_on == "all values" else f" on {worst.judged_on}"
    low = f"Output '{worst.name}' has {worst.sqnr_db:.1f} dB{part}, under {gates.floor_db:g} dB."
    yield low + " Check what pruning costs your task, with --labels or --metric." * bool(
        result.pruning
    )


def _by_task(result: Result, task: Task[Any], gates: Gates) -> Iterator[str]:
    """The SQNR still counts where the user set it, and for outputs that the task does not read."""
    found = result.agreement
    assert found is not None
    if not found.count:
        yield (
            f"The float model gives no {found.unit} on any sample, so there is no evidence that "
            "the result is right. Check the preprocessing, and give samples on which it responds."
        )
    elif result.floor and not _seems_held(result.floor, found):
        doubt = f" More samples may put it as high as {found.high:.1f}%." * (
            found.high > found.floor
        )
        figure = f"{found.percent:.2f}%, under {found.floor:g}%"
        yield f"The agreement ({found.measure}) is {figure}.{doubt}"
    if 0 < found.count < task.enough and gates.min_agreement is None:
        yield (
            f"The verdict rests on too few {found.unit} to decide: {found.count}, where it needs "
            f"{task.enough}. Give more samples, or --eval-data."
        )
    if gates.min_sqnr is not None:
        yield from _accuracy(result, gates)
        return
    others = (x for x in result.outputs if not (x.name in task.outputs or _INNER.search(x.name)))
    if low := next((x for x in others if x.sqnr_db < gates.floor_db), None):
        yield (
            f"Output '{low.name}', which --task {task.name} does not read, has {low.sqnr_db:.1f} "
            "dB. Hold it with --min-sqnr, or leave it out with --outputs."
        )


def _float_kernels(layers: Iterable[LayerReport], fmt: Format) -> Iterator[str]:
    integer = [
        x
        for x in layers
        if PRECISIONS[x.precision].is_integer and not PRECISIONS[x.precision].floating
    ]
    if fmt.precision.static_bits > 8 and fmt.target.provider is None:
        yield f"On {fmt.target.name}, 16-bit activations compute in float: no faster."
    elif unfused := [x.name for x in integer if x.kernel and not x.integer_kernel]:
        yield f"Float kernels run {len(unfused)} of the quantized layers, such as {unfused[0]}."
