"""The report for a pull-request comment or a CI job summary."""

import re
from collections.abc import Iterable, Sequence

from quantize_cli.errors import printable
from quantize_cli.report import summary, words
from quantize_cli.report.layers import precision_name
from quantize_cli.result import Result

_ICONS = {"good": "\u2705", "warn": "\u26a0\ufe0f", "bad": "\u274c", "plain": "\u23ed\ufe0f"}
_COMMENT_LIMIT = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_WORST_LAYERS = 10

_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_LINKED = re.compile(r"(?<=[@#])(?=\w)|(?<=:)(?=//|[a-z_+-]+:)|(?<=www)(?=\.)", re.IGNORECASE)


def render_markdown(results: Sequence[Result]) -> str:
    blocks = []
    if len(results) > 1:
        blocks.append(_table(*summary.overview(results), 2))
    room = _COMMENT_LIMIT - sum(map(len, blocks))
    # Failures come first, so that they are the last to be left out.
    for index, result in enumerate(sorted(results, key=lambda result: -result.exit_code)):
        section = _section(result)
        room -= len(section)
        if room < 0 and blocks:
            left = words.count(len(results) - index, "model")
            blocks.append(f"The details of {left} do not fit here; see the JSON or HTML report.")
            break
        blocks.append(section)
    return "\n\n".join(blocks)


def _section(result: Result) -> str:
    verdict, tone = summary.verdict(result)
    blocks = [f"### {_ICONS[tone]} {verdict}: {_prose(summary.subject(result))}"]
    if result.error:
        blocks.append(f"> **Error:** {_prose(' '.join(result.error.splitlines()))}")
    blocks += [f"> **Warning:** {_prose(warning)}" for warning in result.warnings]
    if rows := summary.rows(result, verbose=False):
        blocks.append(_facts(rows))
    if worst := _worst_layers(result):
        blocks.append(f"<details><summary>Noisiest layers</summary>\n\n{worst}\n\n</details>")
    return "\n\n".join(blocks)


def _facts(rows: Sequence[summary.Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        icon = "" if row.tone == "plain" else f"{_ICONS[row.tone]} "
        cells.setdefault(row.label, []).append(icon + _prose(row.text))
    lines = [f"| **{label}** | {'<br>'.join(texts)} |" for label, texts in cells.items()]
    return "\n".join(["| | |", "|---|---|", *lines])


def _worst_layers(result: Result) -> str:
    measured = [(layer.sqnr_db, layer) for layer in result.layers if layer.sqnr_db is not None]
    measured.sort(key=lambda item: item[0])
    body = [
        (layer.name, precision_name(layer.precision), layer.kernel or "-", words.decibels(sqnr))
        for sqnr, layer in measured[:_WORST_LAYERS]
    ]
    return _table(("Layer", "Precision", "Kernel", "SQNR"), body, 3) if body else ""


def _table(header: Sequence[str], body: Iterable[Sequence[str]], first_numeric: int) -> str:
    rule = ["---" if index < first_numeric else "---:" for index in range(len(header))]
    cells = [header, rule, *([_escape(cell) for cell in row] for row in body)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _prose(text: str) -> str:
    return _escape(text).replace(" -&gt; ", " \u2192 ")


def _escape(text: str) -> str:
    """Text that renders as itself: no markup, and no link, mention or emoji made from a name."""
    text = _LINKED.sub("\0", _MARKUP.sub(r"\\\g<0>", printable(text)))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace("\0", "<!-- -->")
