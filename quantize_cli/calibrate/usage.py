"""Which tensors a draft needs calibrated, and what they show of each layer's use."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from quantize_cli.calibrate.statistics import Statistics
from quantize_cli.graph.edit import name_of
from quantize_cli.plan.draft import Draft
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import Plan


def wanted_tensors(draft: Draft, plan: Plan, layers: Iterable[Layer]) -> list[str]:
    inputs = [x.input for x in layers if x.is_product and x.input not in plan.shared]
    return list(dict.fromkeys([*plan.calibrated, *inputs, *_nested_outputs(draft).values()]))


def seen_by_layers(
    draft: Draft, statistics: Mapping[str, Statistics], plan: Plan
) -> dict[str, Statistics | None]:
    """The statistics of each layer's input. They are empty if no sample reached the layer."""
    seen = {
        x.name: statistics.get(plan.shared.get(x.input, x.input)) for x in draft.layers.values()
    }
    nested = {name: statistics.get(y) for name, y in _nested_outputs(draft).items()}
    return seen | {name: found for name, found in nested.items() if found and not found.count}


def work_of(layer: Layer, seen: Statistics | None, calls: int) -> float:
    """The layer's multiplications for one call."""
    if layer.kind == "table":
        return 0.0
    if seen is None or not layer.is_product:
        return float(layer.parameters)
    rows = seen.count / calls / layer.weight.inputs
    return layer.parameters * rows / math.prod(layer.window.strides if layer.window else ())


def following_values(
    draft: Draft, statistics: Mapping[str, Statistics], plan: Plan, calls: int
) -> Counter[str]:
    """For each layer: the values that quantized nodes write in one call, up to the next layer."""
    counts, layer = Counter[str](), ""
    for node in draft.model.graph.all_nodes():
        if node.name in draft.layers:
            layer = name_of(node)
        elif (name := name_of(node.outputs[0])) in plan.writes and name not in plan.clamped:
            counts[layer] += statistics[name].count // calls if name in statistics else 0
    return counts


def _nested_outputs(draft: Draft) -> dict[str, str]:
    """A layer in a subgraph may read an outer tensor, so only its output shows whether it ran."""
    main = draft.model.graph
    inner = (node for node in main.all_nodes() if node.graph is not main)
    products = {name for name, layer in draft.layers.items() if layer.is_product}
    return {name_of(node): name_of(node.outputs[0]) for node in inner if node.name in products}
