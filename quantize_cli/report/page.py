"""The HTML report: one file that needs no network, and no script for anything but convenience."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import resources

from quantize_cli.report import summary, words
from quantize_cli.report.markup import Html, table, tag
from quantize_cli.report.page_details import detail_sections
from quantize_cli.report.page_exhibits import exhibit_section
from quantize_cli.report.page_tradeoffs import frontier_section, variant_charts
from quantize_cli.result import Result
from quantize_cli.version import __version__


def render_html(results: Sequence[Result]) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    policy += f"script-src 'sha256-{digest}'"
    title = results[0].model if len(results) == 1 else words.count(len(results), "model")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"quantize: {title}"),
        tag("style", style),
    )
    body = tag(
        "body",
        _overview(results) if len(results) > 1 else "",
        *(_article(result, f"m{index}") for index, result in enumerate(results)),
        tag("footer", f"Made by quantize {__version__}"),
        tag("script", script),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}"


def _asset(name: str) -> Html:
    return Html(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _overview(results: Sequence[Result]) -> Html:
    header, cells = summary.overview(results)
    lines = [
        [tag("a", model, href=f"#m{index}"), _badge(results[index]), *figures]
        for index, (model, _, *figures) in enumerate(cells)
    ]
    heading = tag("h1", words.count(len(results), "model"))
    overview = tag("section", table(header, lines, numeric_from=2))
    return tag("nav", heading, overview, *variant_charts(results))


def _badge(result: Result) -> Html:
    verdict, tone = summary.verdict(result)
    return tag("span", verdict, class_=f"badge {tone}")


def _article(result: Result, anchor: str) -> Html:
    outcome = f"\u2192 {result.output}" if result.output else "No model file"
    if result.seconds:
        outcome += f" \u00b7 {result.seconds:.1f} s"
    return tag(
        "article",
        tag(
            "header",
            _badge(result),
            tag("h1", summary.title(result)),
            tag("p", outcome, class_="muted"),
        ),
        *_alerts(result),
        tag("div", *_cards(result), class_="cards"),
        exhibit_section(result.exhibits),
        frontier_section(result),
        _facts(result),
        *detail_sections(result, anchor),
        id=anchor,
    )


def _alerts(result: Result) -> Iterator[Html]:
    if result.error:
        lines = (tag("div", line) for line in result.error.splitlines())
        yield tag("div", *lines, class_="alert bad")
    for row in summary.gate_rows(result):
        yield tag("div", tag("b", row.label), " ", row.text, class_=f"alert {row.tone}")
    for warning in result.warnings:
        yield tag("div", tag("b", "Warning"), " ", warning, class_="alert warn")


def _cards(result: Result) -> Iterator[Html]:
    if size := result.size:
        bars = [(n, words.file_size(n)) for n in (size.float_bytes, size.quantized_bytes)]
        parts = map(partial(tag, "p"), summary.part_lines(result))
        change = words.times(size.ratio, "smaller", "larger")
        yield _card("Size", change, _before_after(bars), *parts)
    if speed := result.speed:
        times = [(ms, words.duration(ms)) for ms in (speed.float_ms, speed.quantized_ms)]
        spread = tag("p", summary.speed_spread(speed), class_="muted")
        phases = map(partial(tag, "p"), summary.phase_lines(speed))
        yield _card("Speed", summary.speed_change(speed), _before_after(times), *phases, spread)
    if found := result.agreement:
        basis = tag("p", summary.agreement_basis(found) if found.count else "", class_="muted")
        figure = f"{found.percent:.2f}%" if found.count else "no evidence"
        kinds = map(partial(tag, "p"), summary.kind_lines(found))
        yield _card("Agreement", figure, tag("p", found.measure), basis, *kinds)
    elif result.outputs:
        worst = min(result.outputs, key=lambda output: output.rank)
        details = [tag("p", f"SQNR on {worst.name} ({worst.judged_on})", class_="muted")]
        if worst.agreement is not None:
            details.insert(0, tag("p", summary.agreement(worst.agreement, worst.agreement_kind)))
        title = "Accuracy" if len(result.outputs) == 1 else "Accuracy, worst output"
        yield _card(title, words.decibels(worst.sqnr_db), *details)
    if task := result.task:
        scores = [(abs(x), f"{x:.4g}") for x in (task.float_score, task.quantized_score)]
        samples = tag("p", f"on {words.count(task.samples, 'sample')}", class_="muted")
        yield _card(task.name, summary.task_change(task), _before_after(scores), samples)


def _card(title: str, figure: str, *details: Html) -> Html:
    return tag("section", tag("h2", title), tag("p", figure, class_="figure"), *details)


def _before_after(pair: Sequence[tuple[float, str]]) -> Html:
    longest = max(amount for amount, _ in pair) or 1
    cells = []
    for label, (amount, text) in zip(("before", "after"), pair, strict=True):
        bar = tag("i", class_=label, style=f"width:{100 * amount / longest:.1f}%")
        cells += [tag("span", label, class_="muted"), tag("span", bar), tag("span", text)]
    return tag("div", *cells, class_="bars")


def _facts(result: Result) -> Html:
    """What the cards leave unsaid."""
    listed = result.agreement or len(result.outputs) != 1
    rows = [
        *(summary.accuracy_rows(result, verbose=True) if listed else ()),
        *(summary.pruning_rows(result.pruning, verbose=True) if result.pruning else ()),
        *summary.method_rows(result),
        *(summary.Row("Note", note) for note in result.notes),
    ]
    items, previous = [], None
    for row in rows:
        if row.label != previous:
            items.append(tag("dt", previous := row.label))
        items.append(tag("dd", row.text, class_=row.tone))
    return tag("section", tag("dl", *items)) if items else Html()
