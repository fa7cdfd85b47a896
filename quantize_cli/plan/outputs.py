"""What the graph shows about each output, for judging it fairly."""

from collections.abc import Callable

import onnx_ir as ir

from quantize_cli.graph.edit import made_by, name_of, reached, subgraphs
from quantize_cli.plan.operators import WEIGHTED

_SELECTING = ("NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique")


def independent_outputs(model: ir.Model) -> frozenset[str]:
    """Those that no weighted layer feeds, so that quantization has nothing to change in them."""
    fed = _downstream(model, lambda node: node.op_type in WEIGHTED or node.domain != "")
    return frozenset(map(name_of, model.graph.outputs)) - fed


def selected_outputs(model: ir.Model) -> frozenset[str]:
    """Those whose rows are picked by score, so that near ties can change their order."""
    return _downstream(model, lambda node: node.op_type in _SELECTING)


def suppressed_outputs(model: ir.Model) -> frozenset[str]:
    return _downstream(model, lambda node: node.op_type == "NonMaxSuppression")


def sigmoid_outputs(model: ir.Model) -> frozenset[str]:
    return frozenset(name_of(x) for x in model.graph.outputs if made_by(x, "Sigmoid"))


def _downstream(model: ir.Model, is_start: Callable[[ir.Node], bool]) -> frozenset[str]:
    owners = {x: node for node in model.graph for body in subgraphs(node) for x in body.all_nodes()}
    starts = (owners.get(node, node) for node in model.graph.all_nodes() if is_start(node))
    found = reached(starts, lambda node: (owners.get(x, x) for x in node.successors()))
    return frozenset(name_of(value) for value in model.graph.outputs if value.producer() in found)
