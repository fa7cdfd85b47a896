"""What there is to say about a result, before any format has its way with it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from quantize_cli.calibrate.methods import METHODS
from quantize_cli.report import words
from quantize_cli.report.layers import kernel_lines, layer_groups, precision_line
from quantize_cli.result import (
    Agreement,
    DataSummary,
    KeptWidth,
    OutputQuality,
    Pruning,
    Result,
    Size,
    Speed,
    TaskScore,
)

Tone = Literal["good", "warn", "bad", "plain"]

_VERDICTS: dict[str, tuple[str, Tone]] = {
    "ok": ("Done", "good"),
    "skipped": ("Skipped, up to date", "plain"),
    "gate_missed": ("Gate missed", "bad"),
    "nothing_quantized": ("Nothing quantized", "bad"),
    "bad_input": ("Bad input", "bad"),
    "fault": ("Failed", "bad"),
}
_UNMET = {"smaller": "not smaller", "faster": "not faster", "right": "not shown to be right"}
_NEARLY_ALL = 0.95
_SHORT_LIST = 4


@dataclass(frozen=True)
class Row:
    label: str
    text: str
    tone: Tone = "plain"


def verdict(result: Result) -> tuple[str, Tone]:
    text, tone = _VERDICTS[result.status]
    if result.status == "ok" and result.warnings:
        text, tone = f"Done with {words.count(len(result.warnings), 'warning')}", "warn"
    unmet = ", ".join(_UNMET[promise] for promise in result.unmet)
    if result.status == "ok" and result.next_step:
        return f"Under its quality floor ({result.next_step})", "warn"
    if result.status == "gate_missed" and all(x.outcome != "missed" for x in result.gates):
        text = "Gate undecided"
    return f"{text} ({unmet})" if unmet else text, tone


def subject(result: Result) -> str:
    if result.output is not None:
        return f"{title(result)} -> {result.output}"
    return title(result) + " (no model written)" * (result.exit_code != 0)


def title(result: Result) -> str:
    return f"{result.model} as {result.variant}" if result.variant else result.model


def rows(result: Result, *, verbose: bool) -> list[Row]:
    """The summary, most important first. Unless `verbose`, long lists are cut."""
    return [
        *gate_rows(result),
        *_measured_rows(result, verbose),
        *(pruning_rows(result.pruning, verbose) if result.pruning else ()),
        *method_rows(result),
        *_layer_rows(result, verbose),
        *(Row("Note", note) for note in result.notes),
    ]


def gate_rows(result: Result) -> Iterator[Row]:
    for gate in sorted(result.gates, key=lambda gate: gate.passed):
        text = f"--{gate.name}: {gate.message}"
        yield Row("Passed", text, "good") if gate.passed else Row(gate.outcome.title(), text, "bad")


def _measured_rows(result: Result, verbose: bool) -> Iterator[Row]:
    if result.size:
        line = size_line(result.size)
        if result.quantized_share is not None and result.quantized_share < _NEARLY_ALL:
            line += f"; {result.quantized_share:.0%} of the weights are quantized"
        yield Row("Size", line, "warn" if "smaller" in result.unmet else "plain")
    yield from (Row("Size", line) for line in part_lines(result))
    if result.speed:
        yield Row(
            "Speed", speed_line(result.speed), "warn" if "faster" in result.unmet else "plain"
        )
        yield from (Row("Speed", line) for line in phase_lines(result.speed))
    if result.agreement:
        yield Row("Agreement", agreement_line(result.agreement))
        yield from (Row("Agreement", line) for line in kind_lines(result.agreement))
    yield from accuracy_rows(result, verbose)
    if result.task:
        yield Row("Task", task_line(result.task))


def accuracy_rows(result: Result, verbose: bool) -> Iterator[Row]:
    label = "Outputs" if result.agreement else "Accuracy"
    # Beside the task's agreement, an output's own would only confuse.
    outputs = [replace(x, agreement=None) if result.agreement else x for x in result.outputs]
    yield from (Row(label, line) for line in output_lines(outputs, verbose))
    if result.size and not result.outputs and result.status != "skipped":
        yield Row("Accuracy", "not measured: that needs real samples (--data)")


def method_rows(result: Result) -> Iterator[Row]:
    """How the model was quantized and checked."""
    if result.target not in (None, "cpu"):
        yield Row("Target", str(result.target))
    yield from (Row("Kernels", line) for line in kernel_lines(result.layers))
    if line := precision_line(result.layers):
        yield Row("Precision", line)
    if result.tensors:
        yield Row("Thresholds", _threshold_line(result))
    if kept := [f"{name} on {n:,}" for name, n in result.refinements.items() if n]:
        yield Row("Refined", ", ".join(kept))
    if result.search_runs and any(layer.raised for layer in result.layers):
        yield Row("Search", words.count(result.search_runs, "model run"))
    if result.data:
        yield from data_rows(result.data, calibrated=result.method is not None)


def data_rows(data: DataSummary, *, calibrated: bool = True) -> Iterator[Row]:
    yield Row("Data", data.description)
    if data.synthetic:
        return
    checked = words.count(data.check_samples, "sample")
    if not (calibrated and data.calibration_samples):
        yield Row("Data", f"checked on {checked}")
    elif data.held_out:
        yield Row(
            "Data", f"calibrated on {data.calibration_samples:,}, checked on {checked} held out"
        )
    else:
        yield Row("Data", f"none held out: checked on {checked} that calibration also saw", "warn")


def size_line(size: Size) -> str:
    before, after = words.file_size(size.float_bytes), words.file_size(size.quantized_bytes)
    return f"{words.times(size.ratio, 'smaller', 'larger')}, {before} -> {after}"


def part_lines(result: Result) -> list[str]:
    return [f"{x.file}: {size_line(x.size)}" for x in result.parts if len(result.parts) > 1]


def speed_line(speed: Speed) -> str:
    before, after = words.duration(speed.float_ms), words.duration(speed.quantized_ms)
    return f"{speed_change(speed)}, {before} -> {after} ({speed_spread(speed)})"


def phase_lines(speed: Speed) -> Iterator[str]:
    for name, phase in speed.phases.items():
        before, after = words.duration(phase.float_ms), words.duration(phase.quantized_ms)
        yield f"{name}: {speed_change(phase)}, {before} -> {after}"


def speed_change(speed: Speed) -> str:
    if speed.low < 1 < speed.high:
        return f"{speed.speedup:.2f}x, within the noise"
    return words.times(speed.speedup, "faster", "slower")


def speed_spread(speed: Speed) -> str:
    provider = speed.provider.removesuffix("ExecutionProvider")
    threads = words.count(speed.threads, "thread")
    return f"speed-up {speed.low:.2f}-{speed.high:.2f}, {provider}, {threads}"


def output_lines(outputs: Sequence[OutputQuality], verbose: bool) -> list[str]:
    """Worst first, so that a cut list still shows what decides the verdict."""
    ranked = sorted(outputs, key=lambda output: output.rank)
    lines = [_output_line(output) for output in ranked]
    if verbose or len(lines) <= _SHORT_LIST + 1:
        return lines
    floor = words.decibels(ranked[_SHORT_LIST].sqnr_db)
    return [*lines[:_SHORT_LIST], f"{len(lines) - _SHORT_LIST:,} more outputs, {floor} or better"]


def _output_line(output: OutputQuality) -> str:
    if math.isnan(output.sqnr_db):
        return f"no evidence on {output.name}, which is {output.no_evidence} on every sample"
    line = "exact" if output.sqnr_db >= 200 else f"{output.sqnr_db:.1f} dB SQNR"
    line += f" on {output.name}"
    if math.isfinite(output.low_db) and output.sqnr_db < 200:
        line += f", {output.low_db:.1f} to {output.high_db:.1f} at 95%"
    if output.judged_on != "all values":
        line += f" ({output.judged_on}; {output.pooled_sqnr_db:.1f} dB over all values)"
    if output.agreement is not None:
        line += f", {agreement(output.agreement, output.agreement_kind)}"
    return line


def agreement(share: float, kind: str | None) -> str:
    return f"{words.percent(share)} agreement" + (f" ({kind})" if kind else "")


def agreement_line(found: Agreement) -> str:
    if not found.count:
        return f"no evidence: the float model gives no {found.unit}"
    return f"{found.percent:.2f}% {found.measure}, {agreement_basis(found)}"


def agreement_basis(found: Agreement) -> str:
    others = "".join(f"; {name} {value:.4g}" for name, value in found.figures.items())
    spread = f"{found.low:.1f}-{found.high:.1f}% at 95%, floor {found.floor:g}%"
    return f"on {found.count:,} {found.unit} ({spread}){others}"


def kind_lines(found: Agreement) -> list[str]:
    listed = ", ".join(f"{kind} {value:.3g}" for kind, value in found.kl_by_kind.items())
    return [f"KL divergence on its own writing: {listed}"] if listed else []


def task_line(task: TaskScore) -> str:
    scores = f"{task.float_score:.4g} -> {task.quantized_score:.4g}"
    line = f"{task.name} {scores}, {task_change(task)} on {words.count(task.samples, 'sample')}"
    return line + "".join(f"; {name} {a:.4g} -> {b:.4g}" for name, (a, b) in task.beside.items())


def task_change(task: TaskScore) -> str:
    drop = task.drop_percent
    ways = ("higher", "lower") if task.higher_is_better else ("better", "worse")
    return "unchanged" if drop == 0 else f"{abs(drop):.2f}% {ways[drop > 0]}"


def pruning_rows(pruning: Pruning, verbose: bool) -> Iterator[Row]:
    alone = output_lines(pruning.outputs, verbose)
    if pruning.speedup is not None:
        alone.insert(0, words.times(pruning.speedup, "faster", "slower") + ", both in float")
    if pruning.task:
        alone.append(task_line(pruning.task))
    yield from (Row("Pruning", line) for line in _kept_lines(pruning, verbose))
    yield from (Row("Pruning", f"pruning alone: {line}") for line in alone)
    for line in output_lines(pruning.quantization_outputs, verbose):
        yield Row("Pruning", f"quantization alone: {line}")


def _kept_lines(pruning: Pruning, verbose: bool) -> Iterator[str]:
    if pruning.widths:
        units = {x.unit: [y for y in pruning.widths if y.unit == x.unit] for x in pruning.widths}
        sums = (
            KeptWidth("", n, sum(y.kept for y in x), sum(y.of for y in x)) for n, x in units.items()
        )
        yield f"keeps {pruning.width_share:.0%} of the prunable work: {', '.join(map(str, sums))}"
        yield from (f"{x}: {x.layer}" for x in pruning.widths if verbose)
    if pruning.layers:
        shares = pruning.shares if len(set(pruning.shares)) > 1 else [pruning.keep]
        listed, layers = (f"{100 * x:g}%" for x in shares), ", ".join(map(str, pruning.layers))
        kept = f"keeps {', '.join(listed)} of tokens at layers {layers} (score: {pruning.score})"
        yield kept + ", and merges the rest into them" * pruning.merged


def method_name(method: str) -> str:
    return (method in METHODS and METHODS[method].label) or method


def _threshold_line(result: Result) -> str:
    counts = Counter(tensor.method for tensor in result.tensors)
    asked, overridden = result.method or "auto", counts.pop("override", 0)
    if asked == "auto":
        chosen = [f"{method_name(method)} for {n:,}" for method, n in counts.most_common()]
        parts = [f"auto: {', '.join(chosen)}"] if chosen else []
    else:
        parts = [f"{method_name(asked)}: {counts.pop(asked, 0):,} of {len(result.tensors):,}"]
        for method, n in counts.most_common():
            why = " where clipping was worse" if method in ("absmax", "minmax") else ""
            parts.append(f"{method_name(method)} for {n:,}{why}")
    return "; ".join([*parts, *([f"overrides for {overridden:,}"] if overridden else [])])


def _layer_rows(result: Result, verbose: bool) -> Iterator[Row]:
    for label, groups in layer_groups(result.layers).items():
        cut = not verbose and len(groups) > _SHORT_LIST + 1
        for group in groups[:_SHORT_LIST] if cut else groups:
            names = words.listing(group.names, None if verbose else _SHORT_LIST)
            yield Row(label, f"{group.heading}: {names}")
        if cut:
            rest = sum(len(group.names) for group in groups[_SHORT_LIST:])
            yield Row(label, f"and {rest:,} more layers; -v lists them")


def overview(results: Sequence[Result]) -> tuple[Sequence[str], list[Sequence[str]]]:
    """The header and the lines of the table that ends a batch."""
    header = "Model", "Result", "Size", "Smaller", "Speed-up", "SQNR", "Agreement"
    width = len(header) - (not any(result.agreement for result in results))
    return header[:width], [_overview_cells(result)[:width] for result in results]


def _overview_cells(result: Result) -> tuple[str, ...]:
    size, speed, sqnr, found = result.size, result.speed, result.sqnr_db, result.agreement
    return (
        title(result),
        verdict(result)[0],
        words.file_size(size.quantized_bytes) if size else "-",
        f"{size.ratio:.2f}x" if size else "-",
        f"{speed.speedup:.2f}x" if speed else "-",
        "-" if sqnr is None else words.decibels(sqnr),
        f"{found.percent:.2f}%" if found and found.count else "-",
    )
