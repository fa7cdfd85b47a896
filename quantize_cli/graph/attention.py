"""Attention spelled out in plain operators: a Softmax between two products of activations.

The match is loose. A reader that rewrites an attention adds the conditions that its rewrite needs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, is_constant, is_op, made_by, scalar, sole_reader
from quantize_cli.graph.rewrite import operand

SWAP_HEADS, TOKENS_LAST = (0, 2, 1, 3), (0, 2, 3, 1)
_MAX_STEPS = 8  # Nodes between a product and its Softmax. More risks a false match.
_AFTER = ("Cast", "Where", "Mul", "Identity", "Dropout", "Reshape")
_BEFORE = (*_AFTER, "Add", "Sub", "Div", "Tanh", "Max", "Clip", "Flatten")

Steps = tuple[tuple[ir.Node, int], ...]
"""Nodes in running order, each with the place of the input that the one before it makes."""


@dataclass(frozen=True)
class AttentionNodes:
    product: ir.Node
    """Of the queries and the keys."""
    to_softmax: Steps
    softmax: ir.Node
    to_weighing: Steps
    weighing: ir.Node
    """The product with the values."""

    def operands(self) -> tuple[ir.Value, ir.Value, ir.Value, float]:
        """The queries and keys before their own factors, the values, and those factors in one."""
        (queries, first), (keys, second) = (_unscaled(operand(self.product, i)) for i in (0, 1))
        return queries, keys, operand(self.weighing, 1), first * second

    def factor_and_mask(self) -> tuple[float, ir.Value | None] | None:
        """If the weights are softmax(product * factor + mask) along the keys, and no more."""
        scores, mask = operand(self.softmax, 0), None
        if add := made_by(scores, "Add"):
            scores, mask = operand(add, 0), operand(add, 1)
        scores, factor = _unscaled(scores)
        is_plain = scores.producer() is self.product and _is_along_keys(self.softmax)
        return (factor, mask) if is_plain else None


def attentions_in(graph: ir.Graph) -> list[AttentionNodes]:
    """One for each Softmax, in the order of the graph."""
    found: dict[ir.Node, AttentionNodes] = {}
    for weighing in filter(_multiplies_activations, graph):
        weights = _way_back(weighing.inputs[0], lambda node: is_op(node, "Softmax"), _AFTER)
        scores = weights and _way_back(weights[0].inputs[0], _multiplies_activations, _BEFORE)
        if weights and scores:
            found.setdefault(weights[0], AttentionNodes(*scores, *weights, weighing))
    return list(found.values())


def has_own_softmax(weighing: ir.Node) -> bool:
    """Whether this product alone reads one's rows, past the zeros that fill a fully masked row."""
    weights, readers = operand(weighing, 0), {weighing}
    is_own = sole_reader(weights) is weighing
    if (zeros := made_by(weights, "Where")) and (test := made_by(zeros.inputs[0], "IsNaN")):
        weights, readers = operand(zeros, 2), {zeros, test}
    softmax = made_by(weights, "Softmax")
    return (
        bool(is_own and softmax and _is_along_keys(softmax)) and {*weights.consumers()} == readers
    )


def split_into(heads: ir.Value, *orders: tuple[int, ...]) -> tuple[ir.Node, ir.Node] | None:
    """The Reshape and the Transpose, in one of these orders, that make heads of a projection."""
    swap = made_by(heads, "Transpose")
    split = made_by(swap.inputs[0], "Reshape") if swap and order_of(swap) in orders else None
    return (split, swap) if split and swap else None


def order_of(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(attribute(transpose, "perm", ()))


def way_on(value: ir.Value, *op_types: str) -> list[ir.Node]:
    """A chain of these operators, if each alone reads more than the shape of the one before."""
    nodes = []
    for op_type in op_types:
        readers = [node for node in value.consumers() if not is_op(node, "Shape", "Size")]
        if len(readers) != 1 or not is_op(readers[0], op_type):
            return []
        nodes += readers
        value = readers[0].outputs[0]
    return nodes


def _way_back(
    value: ir.Value | None,
    is_origin: Callable[[ir.Node], bool],
    op_types: tuple[str, ...],
    steps: int = _MAX_STEPS,
) -> tuple[ir.Node, Steps] | None:
    node = value.producer() if value else None
    if node and is_origin(node):
        return node, ()
    if node and steps and is_op(node, *op_types):
        for index, source in enumerate(node.inputs):
            if found := _way_back(source, is_origin, op_types, steps - 1):
                return found[0], (*found[1], (node, index))
    return None


def _multiplies_activations(node: ir.Node) -> bool:
    return is_op(node, "MatMul") and not any(map(is_constant, node.inputs))


def _is_along_keys(softmax: ir.Node) -> bool:
    return attribute(softmax, "axis", -1) in (-1, 3)


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    node = made_by(value, "Mul", "Div")
    if node is None or not (number := scalar(node.inputs[1])):
        return value, 1.0
    return operand(node, 0), number if is_op(node, "Mul") else 1 / number
