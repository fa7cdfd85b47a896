"""Gives every node and value a name that is unique in the whole model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import onnx_ir as ir

from quantize_cli.graph.edit import all_values

Named = TypeVar("Named", ir.Node, ir.Value)


def name_everything(model: ir.Model) -> None:
    """The first holder of a name keeps it. An omitted optional output stays nameless, since that
    is how ONNX omits it."""
    graphs = list(model.graphs())
    for graph in graphs:
        graph.name = graph.name or "graph"
    _make_unique([node for graph in graphs for node in graph], lambda node: node.op_type)
    interface = (*model.graph.inputs, *model.graph.outputs)
    values = dict.fromkeys((*interface, *all_values(model)))
    _make_unique([v for v in values if v.name or v.uses() or v.is_graph_output()], lambda _: "t")


def _make_unique(items: Sequence[Named], default: Callable[[Named], str]) -> None:
    taken = {item.name for item in items}
    seen: set[str] = set()
    counts: Counter[str] = Counter()
    for item in items:
        if item.name and item.name not in seen:
            seen.add(item.name)
            continue
        stem = item.name or default(item)
        counts[stem] += 1
        while (name := f"{stem}_{counts[stem]}") in taken:
            counts[stem] += 1
        taken.add(name)
        item.name = name
