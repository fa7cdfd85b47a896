"""The HTML report's section on the worst samples."""

import base64
from collections.abc import Sequence

from quantize_cli.report.markup import Html, tag
from quantize_cli.result import Exhibit, Panel


def exhibit_section(exhibits: Sequence[Exhibit]) -> Html:
    if not exhibits:
        return Html()
    explanation = tag("p", "Where the two models' answers differ most.", class_="muted")
    return tag("section", tag("h2", "The worst samples"), explanation, *map(_exhibit, exhibits))


def _exhibit(exhibit: Exhibit) -> Html:
    heading = tag("h3", tag("code", exhibit.place), f" {exhibit.percent:.1f}% agreement")
    sides = _panel("Float", exhibit.before), _panel("Quantized", exhibit.after)
    return tag("div", heading, *sides, class_="exhibit")


def _panel(side: str, panel: Panel) -> Html:
    source = f"data:image/jpeg;base64,{base64.b64encode(panel.picture).decode()}"
    pieces = (tag("mark", text) if differs else text for text, differs in panel.spans)
    return tag(
        "figure",
        tag("figcaption", tag("b", side), f" {panel.caption}"),
        tag("img", src=source, alt=f"The {side.lower()} model's answer") if panel.picture else "",
        tag("div", *pieces, class_="answer"),
    )
