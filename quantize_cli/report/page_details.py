"""The HTML report's sections on single layers and tensors."""

from collections.abc import Iterator, Sequence

from quantize_cli.report import charts, words
from quantize_cli.report.layers import Group, layer_groups, precision_name
from quantize_cli.report.markup import Html, table, tag
from quantize_cli.report.summary import method_name
from quantize_cli.result import LayerReport, Result, TensorReport

_GROUP_TITLES = {
    "Raised": "Raised to reach the quality floor",
    "Float": "What stayed float, and why",
    "Changed": "Given another precision",
}
_BAR_KINDS = {
    "integer": "integer kernel",
    "raised": "raised by the floor",
    "other": "float or unknown kernel",
}
_OPEN_UP_TO = 12


def detail_sections(result: Result, anchor: str) -> Iterator[Html]:
    layers = result.layers
    if kinds := {charts.layer_kind(layer) for layer in layers if layer.sqnr_db is not None}:
        yield _section(
            "Error by layer",
            "SQNR at each layer's own output, in graph order. A taller bar is a noisier layer.",
            charts.layer_chart(layers, anchor),
            _legend(**{kind: text for kind, text in _BAR_KINDS.items() if kind in kinds}),
        )
    for label, groups in layer_groups(layers).items():
        yield tag("section", tag("h2", _GROUP_TITLES[label]), *map(_group, groups))
    if result.tensors:
        yield _tensor_section(result.tensors)
    if layers:
        yield _section(
            "Layers and their kernels",
            "The operator that onnxruntime really runs each one in. Click a heading to sort.",
            _filter("layers"),
            _layer_table(layers, anchor),
        )


def _section(title: str, explanation: str, *content: Html) -> Html:
    return tag("section", tag("h2", title), tag("p", explanation, class_="muted"), *content)


def _legend(**entries: str) -> Html:
    keys = (tag("span", tag("i", class_=kind), text) for kind, text in entries.items())
    return tag("p", *keys, class_="legend")


def _filter(noun: str) -> Html:
    return tag("input", type="search", placeholder=f"Filter {noun}", aria_label=f"Filter {noun}")


def _group(group: Group) -> Html:
    names = tag("p", *(tag("code", name) for name in group.names), class_="names")
    expanded = "" if len(group.names) <= _OPEN_UP_TO else None
    return tag("details", tag("summary", group.heading), names, open=expanded)


def _layer_table(layers: Sequence[LayerReport], anchor: str) -> Html:
    header = ["Layer", "Operator", "Precision", "Kernel", "Parameters", "SQNR"]
    with_harm = any(layer.harm_db is not None for layer in layers)
    body = [
        [
            tag("code", layer.name, id=f"{anchor}-{index}"),
            layer.op_type,
            tag("span", precision_name(layer.precision), title=layer.reason),
            tag("span", tag("i", class_=charts.layer_kind(layer)), layer.kernel or "not known"),
            tag("data", f"{layer.parameters:,}", value=layer.parameters),
            _decibels(layer.sqnr_db),
            *([_decibels(layer.harm_db)] if with_harm else []),
        ]
        for index, layer in enumerate(layers)
    ]
    return table(header + ["Model SQNR, this alone"] * with_harm, body, numeric_from=4)


def _decibels(value: float | None) -> Html:
    """A figure that was not measured sorts with the best."""
    if value is None:
        return tag("data", "-", value=1000)
    return tag("data", words.decibels(value), value=value)


def _tensor_section(tensors: Sequence[TensorReport]) -> Html:
    curves = any(tensor.kl_curve for tensor in tensors)
    keys = {"raised": "KL divergence by threshold"} if curves else {}
    figures = map(_tensor_figure, sorted(tensors, key=lambda tensor: tensor.sqnr_db))
    return _section(
        "Activation ranges",
        "Each tensor's non-zero values on a log scale, with its thresholds. Noisiest first.",
        _filter("tensors"),
        _legend(kept="kept", clipped="clipped", **keys),
        tag("div", tag("div", *figures, class_="tensors"), class_="scroll"),
    )


def _tensor_figure(tensor: TensorReport) -> Html:
    return tag(
        "figure",
        tag(
            "figcaption",
            tag("code", tensor.name),
            words.decibels(tensor.sqnr_db),
        ),
        charts.tensor_chart(tensor),
        tag("p", f"{method_name(tensor.method)}: {tensor.low:.3g} to {tensor.high:.3g}"),
    )
