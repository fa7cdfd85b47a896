"""Keeps the figures in a data file, and renders the page's tables and its chart from that file.

`python -m benchmarks.page` renders them without measuring anything.
"""

import json
import re
from pathlib import Path
from string import Formatter

from benchmarks.subjects import SUBJECTS
from benchmarks.suites import HEADLINE, SUITES, Row
from benchmarks.workspace import ROOT, Record

PAGE = ROOT / "docs/benchmarks.md"
DATA = "benchmarks.jsonl"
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
    **{
        x: f"{{KL, {x.lower()}:.4f}}"
        for x in ("Prose", "Code", "Other languages", "One tile", "Five tiles")
    },
    **{x: f"{{{x}:.3g}}" for x in ("Printed", "On the CPU", "On WebGPU")},
    "Unbacked MB": "{unbacked_mb:,.0f}",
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
    "Printed interval": "{printed task}: {printed low:.1f}-{printed high:.1f}%",
    "Over unpruned": "{over unpruned:.2f}x",
    "Over the peer": "{over the peer:.2f}x",
    "Printed score": "{printed quantized_score:.2%}",
    "False passes": "{false passes %:.0f}%",
    "Passes with room": "{passes with room %:.0f}%",
    "Figures": "{figures}",
}
_OF_THE_TOOL = ("sqnr_db", "printed percent", "float_score", "quantized_score", "drop_percent")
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


def read(folder: Path) -> list[Record]:
    path = folder / DATA
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []


def save(folder: Path, suite: str, item: Row, measured: Record, machine: str) -> list[Record]:
    """Replaces one row's records, and keeps those of every other row that a suite still has."""
    key = {"suite": suite, "row": _name(item)}
    new = [key | line | {"machine": machine} for line in lines(suite, item, measured)]
    records = [x for x in read(folder) if not key.items() <= x.items()] + new
    order = [(name, _name(row)) for name in SUITES for row in SUITES[name].rows]
    kept = [x for place in order for x in records if (x["suite"], x["row"]) == place]
    partial = (folder / DATA).with_suffix(".partial")
    partial.write_bytes("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in kept).encode())
    partial.replace(folder / DATA)
    return new


def publish(folder: Path) -> Path:
    records, page = read(folder), folder / PAGE.name
    page.write_text(fill(PAGE.read_text(encoding="utf-8"), records), encoding="utf-8")
    if drawn := [x for x in records if x["suite"] == "peers" and "Speed-up" in x["figures"]]:
        _draw(drawn, folder / CHART)
    return page


def fill(text: str, records: list[Record]) -> str:
    """`<!-- suite -->` shows all of a suite's columns, and `<!-- suite: A, B -->` only those."""

    def block(match: re.Match[str]) -> str:
        marker, suite, named = match.groups()
        columns = named.split(", ") if named else list(SUITES[suite].columns)
        found = [x for x in records if x["suite"] == suite]
        return f"{marker}\n\n{_table(found, columns)}\n\n<!-- end -->" if found else match[0]

    return re.sub(r"(<!-- (\w+)(?:: ([^>]+))? -->).*?<!-- end -->", block, text, flags=re.DOTALL)


def _name(item: Row) -> str:
    return f"{item.model} {item.title}".replace("`", "").strip()


def lines(suite: str, item: Row, measured: Record) -> list[Record]:
    """A listing gives a line for each file that it measured, and any other row gives one."""
    if "lines" in measured:
        return [_line(suite, line, *_names(line)) for line in measured["lines"]]
    subject = SUBJECTS.get(item.model)
    title, task = (subject.title, subject.task.name) if subject else ("", "")
    return [_line(suite, measured | {"task": task}, title, item.title)]


def _names(line: Record) -> list[str]:
    names = (" ".join(str(line[x]) for x in keys if x in line) for keys in _NAMING)
    return [re.sub(r"--\w.*", lambda flags: f"`{flags[0]}`", name.strip()) for name in names]


def _line(suite: str, fields: Record, model: str, tool: str) -> Record:
    """The column of figures takes the numbers that have no column of their own."""
    templates = {column: COLUMNS[column] for column in SUITES[suite].columns}
    shown = {field for x in templates.values() for _, field, _, _ in Formatter().parse(x)}
    rest = "; ".join(
        f"{key.replace('_', ' ')} {value:.4g}"
        for key, value in fields.items()
        if isinstance(value, int | float) and key not in shown and not key.endswith(_OF_THE_TOOL)
    )
    cells = {column: _cell(x, fields | {"figures": rest}) for column, x in templates.items()}
    if "error" in fields:
        cells["Error"] = f"failed: {_one_line(fields['error'])}"
    return {"model": model, "tool": tool, "figures": {k: x for k, x in cells.items() if x}}


def _cell(template: str, fields: Record) -> str:
    try:
        return template.format(**{key: x for key, x in fields.items() if x is not None})
    except KeyError:
        return ""


def _one_line(error: str) -> str:
    without_folders = re.sub(r"(?<![\w.])/(?:[\w.-]+/)+", "", error)
    return "`" + " ".join(re.sub("[|`]", " ", without_folders).split())[:120] + "`"


def _table(records: list[Record], columns: list[str]) -> str:
    """Where the rows come from several machines, each tool gets the number of its own."""
    marks = {x: f"[{n}]" for n, x in enumerate(dict.fromkeys(x["machine"] for x in records), 1)}
    if len(marks) == 1:
        marks = dict.fromkeys(marks, "")
    table = [
        ["Model", "Tool", *columns],
        ["---", "---", *("---" if x in _TEXT else "--:" for x in columns)],
    ]
    previous = None
    for record in records:
        model, tool = record["model"], f"{record['tool']} {marks[record['machine']]}".strip()
        first, *rest = (record["figures"].get(column, "") for column in columns)
        first = record["figures"].get("Error", first)
        table.append(["" if model == previous else model, tool, first, *rest])
        previous = model
    machines = "; ".join(f"{mark} {machine}".strip() for machine, mark in marks.items())
    return "\n".join([*(f"| {' | '.join(line)} |" for line in table), "", f"On {machines}."])


def _draw(records: list[Record], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.8), layout="constrained")
    panels = dict(zip(HEADLINE, figure.subplots(2, 3, sharex=True).flat, strict=True))
    for model, panel in panels.items():
        panel.set_title(SUBJECTS[model].title, fontsize=11)
        panel.axvline(1, color="0.8", zorder=0)
        panel.spines[["top", "right"]].set_visible(False)
    legend = {}
    items = {_name(item): item for item in SUITES["peers"].rows}
    for record in records:
        item, figures = items[record["row"]], record["figures"]
        point = float(figures["Speed-up"].partition("x")[0]), float(figures["SQNR dB"])
        colour = f"C{list(MARKERS).index(item.name)}"
        size = 16 if item.name == "ours" else 7
        (legend[item.title.strip("`")],) = panels[item.model].plot(
            *point, MARKERS[item.name], color=colour, markersize=size
        )
        panels[item.model].margins(0.12)
    figure.supxlabel("Speed-up over float", fontsize=11)
    figure.supylabel("Output SQNR, dB", fontsize=11)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "fixed", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    publish(PAGE.parent)
