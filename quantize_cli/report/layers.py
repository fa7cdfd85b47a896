"""A model's layers, counted and grouped for a summary."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantize_cli.plan.operators import WEIGHTED
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.report import words
from quantize_cli.result import LayerReport


@dataclass(frozen=True)
class KernelCounts:
    weighted_layers: int
    integer_layers: int
    unknown_layers: int
    tables: int
    integer_tables: int
    unknown_tables: int


@dataclass(frozen=True)
class Group:
    heading: str
    names: list[str]


def is_table(layer: LayerReport) -> bool:
    return layer.op_type in WEIGHTED and WEIGHTED[layer.op_type].family == "table"


def kernel_counts(layers: Sequence[LayerReport]) -> KernelCounts:
    def tally(chosen: list[LayerReport]) -> tuple[int, int, int]:
        integer = sum(layer.integer_kernel for layer in chosen)
        unknown = sum(layer.kernel is None and not layer.integer_kernel for layer in chosen)
        return len(chosen), integer, unknown

    tables = [layer for layer in layers if is_table(layer)]
    return KernelCounts(*tally([layer for layer in layers if not is_table(layer)]), *tally(tables))


def kernel_lines(layers: Sequence[LayerReport]) -> list[str]:
    n = kernel_counts(layers)
    if layers and n.unknown_layers + n.unknown_tables == len(layers):
        return ["not known on this machine"]
    lines = []
    for total, integer, unknown, claim in (
        (
            n.weighted_layers,
            n.integer_layers,
            n.unknown_layers,
            "weighted layers run in integer kernels",
        ),
        (n.tables, n.integer_tables, n.unknown_tables, "embedding tables are read as integers"),
    ):
        if total:
            doubt = f" ({unknown:,} not known)" if unknown else ""
            lines.append(f"{integer:,} of {total:,} {claim}{doubt}")
    return lines


def precision_line(layers: Sequence[LayerReport]) -> str:
    """The mix of precisions, where it says more than the count of integer kernels does."""
    counts = Counter(layer.precision for layer in layers if not is_table(layer))
    plain = all(PRECISIONS[name].is_float or PRECISIONS[name].static_bits == 8 for name in counts)
    if plain and any(layer.kernel for layer in layers):
        return ""
    return ", ".join(f"{n:,} {precision_name(name)}" for name, n in counts.most_common())


def precision_name(precision: str) -> str:
    return PRECISIONS[precision].label or precision


def layer_groups(layers: Iterable[LayerReport]) -> dict[str, list[Group]]:
    """The layers that did not get what was asked for, by what happened to them and then by why."""
    found: dict[str, dict[str, list[str]]] = {"Raised": {}, "Float": {}, "Changed": {}}
    for layer in layers:
        if fate := _fate(layer):
            found[fate[0]].setdefault(fate[1], []).append(layer.name)
    return {
        label: [
            Group(f"{words.count(len(names), 'layer')} {why}", names)
            for why, names in groups.items()
        ]
        for label, groups in found.items()
        if groups
    }


def _fate(layer: LayerReport) -> tuple[str, str] | None:
    why = f" ({layer.reason})" if layer.reason else ""
    if layer.raised:
        return "Raised", f"to {precision_name(layer.precision)}{why}"
    if PRECISIONS[layer.precision].is_float:
        return "Float", f"not quantized{why}"
    if PRECISIONS[layer.precision].stores_only:
        return ("Float", f"with 8-bit weights only{why}") if why and not is_table(layer) else None
    if layer.kernel and not layer.integer_kernel:
        return "Float", f"in {layer.precision}, but run here as float {layer.kernel}{why}"
    return ("Changed", f"to {layer.precision}{why}") if why else None
