"""The variants of a model against each other: what each gains, and what it keeps."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from quantize_cli.report.charts import linear
from quantize_cli.report.markup import Html, tag
from quantize_cli.result import Result

_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 480, 240, 52, 200
_GAINS: dict[str, Callable[[Result], float | None]] = {
    "Times smaller": lambda result: result.size.ratio if result.size else None,
    "Times faster": lambda result: result.speed.speedup if result.speed else None,
}


def variant_charts(results: Sequence[Result]) -> Iterator[Html]:
    for model, group in itertools.groupby((x for x in results if x.variant), lambda x: x.model):
        variants = [x for x in group if math.isfinite(_quality(x))]
        charts = [_chart(variants, *gain) for gain in _GAINS.items()]
        if any(charts):
            yield tag("div", *charts, class_="cards", aria_label=f"The variants of {model}")


def _quality(result: Result) -> float:
    found = result.agreement.percent if result.agreement else result.sqnr_db
    return math.nan if found is None else found


def _chart(variants: Sequence[Result], label: str, gain: Callable[[Result], float | None]) -> Html:
    points = [(times, _quality(result), result) for result in variants if (times := gain(result))]
    if not points:
        return Html()
    gains, qualities, _ = zip(*points, strict=True)
    most, low, high = (
        math.ceil(1.15 * max(gains)),
        math.ceil(min(qualities)) - 1,
        math.ceil(max(qualities)),
    )
    x, y = linear(0, most, _LEFT, _WIDTH - 20), linear(low, high, _BOTTOM, 20)
    measure, unit = ("Agreement", "%") if variants[0].agreement else ("SQNR", " dB")
    parts = [tag("text", label, x=x(most / 2), y=_HEIGHT - 4, text_anchor="middle")]
    for level in (low, (low + high) / 2, high):
        parts.append(tag("line", x1=x(0), x2=x(most), y1=y(level), y2=y(level)))
        parts.append(
            tag("text", f"{level:g}{unit}", x=_LEFT - 6, y=y(level) + 4, text_anchor="end")
        )
    for tick in range(0, most + 1, 1 + most // 10):
        parts.append(tag("text", f"{tick}x", x=x(tick), y=_BOTTOM + 16, text_anchor="middle"))
    # Labels take turns above and below, since two variants often lie close together.
    for turn, (across, up, result) in enumerate(sorted(points, key=lambda point: -point[1])):
        kind = "integer" if result.exit_code == 0 else "other"
        parts.append(tag("circle", cx=x(across), cy=y(up), r=5, class_=kind))
        parts.append(
            tag("text", str(result.variant), x=x(across) + 8, y=y(up) + (-5, 13)[turn % 2])
        )
    title = f"{measure} against {label.lower()}"
    chart = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("section", tag("h2", title), chart)
