"""HTML built so that text is escaped unless it is known to be markup."""

import html
from collections.abc import Iterable, Sequence

from quantize_cli.errors import printable


class Html(str):
    """Finished markup. Any other string is text."""


def tag(element: str, /, *children: str, **attributes: object) -> Html:
    """An element. In an attribute's name, a trailing `_` is dropped and any other becomes `-`."""
    opening = element + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    if element in ("meta", "input", "img"):
        return Html(f"<{opening}>")
    content = "".join(child if isinstance(child, Html) else _escaped(child) for child in children)
    return Html(f"<{opening}>{content}</{element}>")


def _escaped(value: object) -> str:
    return html.escape(f"{value:.1f}" if isinstance(value, float) else printable(str(value)))


def table(header: Sequence[str], body: Iterable[Sequence[str]], *, numeric_from: int) -> Html:
    def row(element: str, cells: Sequence[str]) -> Html:
        classes = ("number" if index >= numeric_from else None for index in range(len(cells)))
        return tag("tr", *(tag(element, c, class_=k) for c, k in zip(cells, classes, strict=True)))

    head = tag("thead", row("th", header))
    rows = tag("tbody", *(row("td", cells) for cells in body))
    return tag("div", tag("table", head, rows), class_="scroll")
