"""What more speed or less size costs: along the frontier, and between a model's variants."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantize_cli.report.charts import linear
from quantize_cli.report.markup import Html, tag
from quantize_cli.result import Result

_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 480, 240, 52, 200
_GAINS = "Times smaller", "Times faster"


class _Point(NamedTuple):
    gains: tuple[float | None, float | None]
    quality: float
    label: str
    is_marked: bool


def variant_charts(results: Sequence[Result]) -> Iterator[Html]:
    for model, group in itertools.groupby((x for x in results if x.variant), lambda x: x.model):
        variants = [x for x in group if math.isfinite(_quality(x))]
        points = [
            _Point(
                (x.size.ratio if x.size else None, x.speed.speedup if x.speed else None),
                _quality(x),
                str(x.variant),
                x.exit_code == 0,
            )
            for x in variants
        ]
        measure = ("Agreement", "%") if any(x.agreement for x in variants) else ("SQNR", " dB")
        if any(charts := [_chart(points, axis, *measure) for axis in range(2)]):
            yield tag("div", *charts, class_="cards", aria_label=f"The variants of {model}")


def frontier_section(result: Result) -> Html:
    if not (result.frontier and (size := result.size)):
        return Html()
    points = [
        _Point(
            (size.float_bytes / x.size_bytes, x.speedup if result.speed else None),
            min(x.closeness_db, 99),
            "chosen" * x.chosen,
            x.chosen,
        )
        for x in result.frontier
    ]
    explanation = (
        "Each point is another choice of precisions, estimated from the chosen one. "
        "--min-speedup and --max-size move along them, and so do the gates on accuracy."
    )
    measure = "Closeness to float" if result.agreement else "SQNR"
    charts = tag(
        "div", *(_chart(points, axis, measure, " dB") for axis in range(2)), class_="cards"
    )
    return tag("section", tag("h2", "The frontier"), tag("p", explanation, class_="muted"), charts)


def _quality(result: Result) -> float:
    found = result.agreement.percent if result.agreement else result.sqnr_db
    return math.nan if found is None else found


def _chart(every: Sequence[_Point], axis: int, measure: str, unit: str) -> Html:
    points, label = [(times, x) for x in every if (times := x.gains[axis])], _GAINS[axis]
    if not points:
        return Html()
    most, qualities = math.ceil(1.15 * max(x for x, _ in points)), [x.quality for _, x in points]
    low, high = math.ceil(min(qualities)) - 1, math.ceil(max(qualities))
    x, y = linear(0, most, _LEFT, _WIDTH - 20), linear(low, high, _BOTTOM, 20)
    parts = [tag("text", label, x=x(most / 2), y=_HEIGHT - 4, text_anchor="middle")]
    for level in (low, (low + high) / 2, high):
        parts.append(tag("line", x1=x(0), x2=x(most), y1=y(level), y2=y(level)))
        parts.append(
            tag("text", f"{level:g}{unit}", x=_LEFT - 6, y=y(level) + 4, text_anchor="end")
        )
    for tick in range(0, most + 1, 1 + most // 10):
        parts.append(tag("text", f"{tick}x", x=x(tick), y=_BOTTOM + 16, text_anchor="middle"))
    # Labels take turns above and below, since two variants often lie close together.
    for turn, (across, point) in enumerate(
        sorted(points, key=lambda x: (x[1].is_marked, -x[1].quality))
    ):
        up, kind = y(point.quality), "integer" if point.is_marked else "other"
        title = tag("title", f"{across:.2f}x, {point.quality:.1f}{unit}")
        parts.append(
            tag("circle", title, cx=x(across), cy=up, r=5 if point.label else 3, class_=kind)
        )
        parts += [tag("text", point.label, x=x(across) + 8, y=up + (-5, 13)[turn % 2])] * bool(
            point.label
        )
    title = Html(f"{measure} against {label.lower()}")
    chart = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("section", tag("h2", title), chart)
