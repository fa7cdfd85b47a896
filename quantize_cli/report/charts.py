"""The HTML report's charts, as inline SVG. Their colours come from the style sheet."""

import math
from collections.abc import Callable, Iterator, Sequence

from quantize_cli.report import words
from quantize_cli.report.markup import Html, tag
from quantize_cli.result import LayerReport, TensorReport

Scale = Callable[[float], float]

_WIDTH, _HEIGHT, _AXIS = 1000, 150, 48
_WIDEST_BAR = 44
_BEST_SHOWN_DB, _WORST_SHOWN_DB = 70, -20
_SMALL_WIDTH, _SMALL_HEIGHT = 220, 64
_CURVE_POINTS = 64


def linear(first: float, last: float, start: float, end: float) -> Scale:
    """Maps first..last to start..end, and anything beyond to the nearer end."""
    span = last - first or 1
    return lambda x: start + (end - start) * min(max((x - first) / span, 0.0), 1.0)


def layer_kind(layer: LayerReport) -> str:
    return "raised" if layer.raised else "integer" if layer.integer_kernel else "other"


def layer_chart(layers: Sequence[LayerReport], anchor: str) -> Html:
    """One bar for each measured layer, linked to its row in the table."""
    measured = {i: layer.sqnr_db for i, layer in enumerate(layers) if layer.sqnr_db is not None}
    levels = _levels(list(measured.values()))
    y = linear(levels[-1], levels[0], _HEIGHT, 10)
    parts = []
    for level in levels:
        parts.append(tag("line", x1=_AXIS, x2=_WIDTH, y1=y(level), y2=y(level)))
        parts.append(tag("text", f"{level} dB", x=_AXIS - 8, y=y(level) + 4, text_anchor="end"))
    step = (_WIDTH - _AXIS) / len(measured)
    width = min(step * 0.8, _WIDEST_BAR) if step > 5 else max(step, 1.5)
    for position, (index, sqnr) in enumerate(measured.items()):
        left, top = _AXIS + (position + 0.5) * step - width / 2, min(y(sqnr), _HEIGHT - 2)
        bar = tag("rect", x=left, y=top, width=width, height=_HEIGHT - top)
        title = tag("title", f"{layers[index].name}: {words.decibels(sqnr)}")
        kind = layer_kind(layers[index])
        parts.append(tag("a", title, bar, href=f"#{anchor}-{index}", class_=kind, tabindex=-1))
    noisiest = min(measured, key=measured.__getitem__)
    caption = f"Noisiest: {layers[noisiest].name}, {words.decibels(measured[noisiest])}"
    parts.append(tag("text", caption, x=_AXIS, y=_HEIGHT + 18))
    box = f"0 0 {_WIDTH} {_HEIGHT + 24}"
    return tag("svg", *parts, viewBox=box, role="img", aria_label=caption)


def _levels(decibels: Sequence[float]) -> range:
    """Round levels that bracket the figures; an exact layer does not flatten the others."""
    worst, best = (
        min(max(extreme(decibels), _WORST_SHOWN_DB), _BEST_SHOWN_DB) for extreme in (min, max)
    )
    return range(10 * math.ceil(worst / 10) - 10, 10 * math.floor(best / 10) + 11, 10)


def tensor_chart(tensor: TensorReport) -> Html:
    first, last = min(tensor.minimum, tensor.low), max(tensor.maximum, tensor.high)
    if not math.isfinite(last - first):
        return Html()
    x = linear(first, last, 1, _SMALL_WIDTH - 1)
    labels = _SMALL_HEIGHT + 12
    return tag(
        "svg",
        *_histogram(tensor, x),
        *_kl_curve(tensor, x),
        tag(
            "path",
            d="".join(f"M{x(t):.1f} 0V{_SMALL_HEIGHT}" for t in (tensor.low, tensor.high)),
            class_="threshold",
        ),
        tag("text", f"{first:.3g}", y=labels),
        tag("text", f"{last:.3g}", x=_SMALL_WIDTH, y=labels, text_anchor="end"),
        viewBox=f"0 0 {_SMALL_WIDTH} {labels + 2}",
        role="img",
        aria_label="Histogram",
    )


def _histogram(tensor: TensorReport, x: Scale) -> Iterator[Html]:
    """Three outlines, not a bar for each bin, which keeps a page of 1,000 tensors light."""
    counts = tensor.histogram
    if not any(counts):
        return
    y = linear(0, math.log1p(max(counts)), _SMALL_HEIGHT, 4)
    edge = linear(0, len(counts), x(tensor.minimum), max(x(tensor.maximum), x(tensor.minimum) + 2))
    low, high = x(tensor.low), x(tensor.high)
    for kind, start, end in (
        ("clipped", 0, low),
        ("kept", low, high),
        ("clipped", high, _SMALL_WIDTH),
    ):
        steps = [
            f"V{y(math.log1p(count)):.0f}H{min(edge(index + 1), end):.1f}"
            for index, count in enumerate(counts)
            if edge(index + 1) > start and edge(index) < end
        ]
        if steps:
            outline = f"M{max(start, edge(0)):.1f} {_SMALL_HEIGHT}{''.join(steps)}V{_SMALL_HEIGHT}z"
            yield tag("path", d=outline, class_=kind)


def _kl_curve(tensor: TensorReport, x: Scale) -> Iterator[Html]:
    """On a log scale of its own. A threshold bounds magnitudes: it is drawn on the longer side."""
    points = [(t, math.log(max(kl, 1e-9))) for t, kl in tensor.kl_curve if math.isfinite(kl)]
    if len(points) < 2:
        return
    lowest = min(points, key=lambda point: point[1])
    points = sorted({*points[:: math.ceil(len(points) / _CURVE_POINTS)], lowest, points[-1]})
    y = linear(lowest[1], max(level for _, level in points), _SMALL_HEIGHT - 4, 4)
    side = -1 if -tensor.minimum > tensor.maximum else 1
    line = " ".join(f"{x(side * threshold):.1f},{y(level):.1f}" for threshold, level in points)
    yield tag("polyline", points=line, class_="kl")
