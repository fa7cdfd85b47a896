"""Fills the block of each suite that has been measured in full, and draws the page's chart."""

import re
from collections.abc import Mapping
from pathlib import Path
from string import Formatter

from benchmarks.subjects import SUBJECTS
from benchmarks.suites import HEADLINE, SUITES, Row
from benchmarks.trial import slug
from benchmarks.workspace import ROOT, Record, Workspace, read_record

PAGE = ROOT / "docs/benchmarks.md"
CHART = "benchmarks.svg"

# A column is blank where the row lacks one of its fields.
COLUMNS = {
    "Score": "{score:.1f}",
    "Float score": "{float_score:.1f} {task}",
    "SQNR dB": "{sqnr_db:.1f}",
    "Default's SQNR dB": "{default_db:.1f}",
    "Smaller": "{smaller:.2f}x",
    "Speed-up": "{speedup:.2f}x ±{spread:.2f}",
    "Times as fast as": "{ratios}",
    "Latency ms": "{ms:.1f}",
    "Time s": "{seconds:.1f}",
    "Peak MB": "{peak_mb:,.0f}",
    "In integers": "{integer_layers}",
    "Set by KL": "{kl_ranges}",
    "Rules": "{rules}",
    "Inference s": "{inference_s:.2f}",
    "Calibration s": "{calibration_s:.2f}",
    "Ratio": "{ratio:.2f}",
    "Largest difference": "{difference:.2g}",
    "MB": "{MB:.1f}",
    "KL": "{KL:.4f}",
    "Same next token": "{same next token %:.1f}%",
    "Changed words": "{changed words %:.1f}%",
    "Wrong words": "{wrong words %:.1f}%",
    "Over float": "{speedup:.2f}x",
    "Prompt": "{prompt:.2f}x",
    "Each token": "{each token:.2f}x",
    "Printed dB": "{printed dB:.1f}",
    "Measured dB": "{measured dB:.1f}",
    "Agreement": "{agreement:.1f}%",
    "Score lost": "{drop_percent:z.1f}%",
    "Printed agreement": "{printed agreement:.1f}%",
    "Printed score": "{printed quantized_score:.2%}",
    "Figures": "{figures}",
}
_OF_THE_TOOL = ("sqnr_db", "float_score", "quantized_score", "drop_percent")
"""A job's lines hold these too. They are shown only where they have a column."""
_TEXT = ("Figures", "Times as fast as")
_NAMING = ("job", "model"), ("runtime", "file", "flags", "padding")
MARKERS = {
    "ours": "*",
    "minmax": "o",
    "dynamic": "s",
    "nncf": "^",
    "optimized": "D",
}


def row_path(space: Workspace, suite: str, item: Row) -> Path:
    return space.results / "rows" / suite / f"{slug(f'{item.model} {item.title}')}.json"


def publish(space: Workspace) -> Path:
    """A quick run's figures mean nothing, so its page stays in the work folder."""
    rows = {
        name: [(item, read_record(row_path(space, name, item))) for item in suite.rows]
        for name, suite in SUITES.items()
    }
    whole = {name: found for name, found in rows.items() if all(row for _, row in found)}
    blocks = {name: _table(name, measured) for name, measured in whole.items()}
    page = space.results / PAGE.name if space.quick else PAGE
    if drawn := [(item, row) for item, row in whole.get("peers", ()) if "speedup" in row]:
        _draw(drawn, page.with_name(CHART))
    page.write_text(fill(PAGE.read_text(encoding="utf-8"), blocks), encoding="utf-8")
    return page


def fill(text: str, blocks: Mapping[str, str]) -> str:
    """Any other block stays as it is."""

    def block(match: re.Match[str]) -> str:
        found = blocks.get(match[1])
        return match[0] if found is None else f"<!-- {match[1]} -->\n\n{found}\n\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", block, text, flags=re.DOTALL)


def lines(suite: str, item: Row, row: Record) -> list[list[str]]:
    if "lines" not in row:
        return [cells(suite, item, row)]
    return [_listed(suite, line) for line in row["lines"]]


def _listed(suite: str, line: Record) -> list[str]:
    """The column of figures takes the numbers that have no column of their own."""
    templates = [COLUMNS[column] for column in SUITES[suite].columns]
    shown = {field for x in templates for _, field, _, _ in Formatter().parse(x)}
    rest = "; ".join(
        f"{key.replace('_', ' ')} {value:.4g}"
        for key, value in line.items()
        if isinstance(value, int | float) and key not in shown and not key.endswith(_OF_THE_TOOL)
    )
    names = [" ".join(str(line[x]) for x in keys if x in line) for keys in _NAMING]
    return [*map(_flags_as_code, names), *_figures(suite, line | {"figures": rest})]


def _flags_as_code(name: str) -> str:
    return re.sub(r"--\w.*", lambda flags: f"`{flags[0]}`", name.strip())


def cells(suite: str, item: Row, row: Record) -> list[str]:
    subject = SUBJECTS.get(item.model)
    fields = row | {"task": subject.task.name if subject else ""}
    return [subject.title if subject else "", item.title, *_figures(suite, fields)]


def _figures(suite: str, fields: Record) -> list[str]:
    figures = [_cell(COLUMNS[column], fields) for column in SUITES[suite].columns]
    if "error" in fields:
        figures[0] = f"failed: {_one_line(fields['error'])}"
    return figures


def _cell(template: str, fields: Record) -> str:
    try:
        return template.format(**{key: x for key, x in fields.items() if x is not None})
    except KeyError:
        return ""


def _one_line(error: str) -> str:
    without_folders = re.sub(r"(?<![\w.])/(?:[\w.-]+/)+", "", error)
    return "`" + " ".join(re.sub("[|`]", " ", without_folders).split())[:120] + "`"


def _table(suite: str, measured: list[tuple[Row, Record]]) -> str:
    columns = SUITES[suite].columns
    table = [
        ["Model", "Tool", *columns],
        ["---", "---", *("---" if x in _TEXT else "--:" for x in columns)],
    ]
    previous = None
    for item, row in measured:
        for model, *rest in lines(suite, item, row):
            table.append(["" if model == previous else model, *rest])
            previous = model
    machines = "; ".join(sorted({row["machine"] for _, row in measured}))
    return "\n".join([*(f"| {' | '.join(line)} |" for line in table), "", f"On {machines}."])


def _draw(measured: list[tuple[Row, Record]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.8), layout="constrained")
    panels = dict(zip(HEADLINE, figure.subplots(2, 3, sharex=True).flat, strict=True))
    for model, panel in panels.items():
        panel.set_title(SUBJECTS[model].title, fontsize=11)
        panel.axvline(1, color="0.8", zorder=0)
        panel.spines[["top", "right"]].set_visible(False)
    legend = {}
    for item, row in measured:
        colour = f"C{list(MARKERS).index(item.name)}"
        size = 16 if item.name == "ours" else 7
        (legend[item.title.strip("`")],) = panels[item.model].plot(
            row["speedup"], row["sqnr_db"], MARKERS[item.name], color=colour, markersize=size
        )
        panels[item.model].margins(0.12)
    figure.supxlabel("Speed-up over float", fontsize=11)
    figure.supylabel("Output SQNR, dB", fontsize=11)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "fixed", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
