"""What `quantize analyze` prints."""

from quantize_cli.errors import printable
from quantize_cli.report import summary, terminal, words
from quantize_cli.report.as_json import document, plain
from quantize_cli.report.summary import Row
from quantize_cli.result import Analysis

_SHOWN = 20


def analysis_json(analysis: Analysis) -> str:
    return document("analysis", exit_code=0, analysis=plain(analysis))


def analysis_text(analysis: Analysis, *, verbose: bool = False) -> str:
    found, figure = analysis.agreement, "the model's SQNR"
    whole = words.decibels(analysis.sqnr_db)
    if found:
        whole, figure = summary.agreement_line(found), "the model's closeness to float"
    needed = _layers_needed(analysis)
    rows = [
        Row("Floor", _floor_line(analysis, needed)),
        Row("Data", analysis.data.description),
        Row(
            "Data", f"measured on some of the {analysis.data.calibration_samples:,} that calibrate"
        ),
        *(Row("Note", note) for note in analysis.notes),
    ]
    shown = analysis.layers if verbose else analysis.layers[: max(_SHOWN, needed or 0)]
    body = [
        (
            layer.name,
            layer.op_type,
            words.decibels(layer.alone_db),
            f"{layer.cumulative_percent:.2f}%" if found else words.decibels(layer.cumulative_db),
            f"{layer.compute_share:.1%}",
        )
        for layer in shown
    ]
    lines = [
        f"{printable(analysis.model)}: {whole} with every layer quantized",
        *terminal.labelled(rows),
        "",
        *terminal.table(
            ("Layer", "Operator", "Alone", "Cumulative", "Compute"), body, numeric=(2, 3, 4)
        ),
    ]
    if hidden := len(analysis.layers) - len(shown):
        lines.append(f"and {hidden:,} more that do less harm; -v lists them")
    lines += [
        "",
        f"Alone: {figure} with only that layer quantized.",
        f"Cumulative: its {'agreement' if found else 'SQNR'} with that layer and those above it "
        "in float, and the rest quantized.",
    ]
    return "\n".join(lines)


def _layers_needed(analysis: Analysis) -> int | None:
    """How many of the worst layers must be float for the floor to hold."""
    if found := analysis.agreement:
        percents = [found.percent, *(layer.cumulative_percent or 0 for layer in analysis.layers)]
        return next((n for n, percent in enumerate(percents) if percent >= found.floor), None)
    steps = [analysis.sqnr_db, *(layer.cumulative_db for layer in analysis.layers)]
    return next((n for n, sqnr in enumerate(steps) if sqnr >= analysis.floor_db), None)


def _floor_line(analysis: Analysis, needed: int | None) -> str:
    found = analysis.agreement
    floor = f"{found.floor:g}% agreement" if found else f"{analysis.floor_db:g} dB"
    if needed is None:
        return f"{floor}, not reached with these layers in float"
    if needed == 0:
        return f"{floor}, met as it is"
    share = sum(layer.compute_share for layer in analysis.layers[:needed])
    return f"{floor}, met with {words.count(needed, 'layer')} in float ({share:.1%} of the compute)"
