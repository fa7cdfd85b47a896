"""The scores of a long attention from an integer product, one head at a time.

One head's scores stay in the cache between the two products. Queries and keys are few beside the
scores, so their ranges are found in each run. The second product stays in float: in 8 bits, most
of a long row's probabilities would round to zero.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import (
    Builder,
    attribute,
    constant,
    is_constant,
    is_op,
    name_of,
    rank,
    remove_unused,
    sole_reader,
)
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.weights import PAIR_LIMIT
from quantize_cli.plan.operators import WEIGHTED

_LEAST_SPREAD = np.float32(1e-12)


class Attention(NamedTuple):
    product: ir.Node
    """Of queries [batch, heads, tokens, size] and keys [batch, heads, size, tokens]."""
    factor: float
    mask: ir.Value | None
    """The same for every head."""
    weighing: ir.Node
    heads: int


def find_attentions(model: ir.Model) -> dict[str, Attention]:
    """By the name of each Softmax."""
    found = {name_of(node): _attention(node) for node in model.graph if is_op(node, "Softmax")}
    return {name: attention for name, attention in found.items() if attention}


def _attention(softmax: ir.Node) -> Attention | None:
    weighing, step = sole_reader(softmax.outputs[0]), _only_source(softmax)
    if weighing is None or not is_op(weighing, "MatMul") or _only_source(weighing) is not softmax:
        return None
    mask, factor = None, 1.0
    if step and is_op(step, "Add") and _suits_every_head(operand(step, 1)):
        mask, step = operand(step, 1), _only_source(step)
    number = constant(step.inputs[1]) if step and is_op(step, "Mul", "Div") else None
    if step and number is not None and number.size == 1 and number.item():
        factor, step = number.item() ** (1 if is_op(step, "Mul") else -1), _only_source(step)
    if step is None or not is_op(step, "MatMul") or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    heads, *others = map(_heads, (operand(step, 0), operand(step, 1), operand(weighing, 1)))
    if not heads or others != [heads, heads] or _is_cached(operand(step, 1)):
        return None
    return Attention(step, factor, mask, weighing, heads)


def _is_cached(keys: ir.Value) -> bool:
    """A decoder would quantize its whole cache again for each token."""
    while (node := keys.producer()) and node.op_type not in WEIGHTED and node.inputs:
        keys = operand(node, 0)
    return keys.is_graph_input()


def _only_source(node: ir.Node) -> ir.Node | None:
    value = operand(node, 0)
    return value.producer() if sole_reader(value) is node else None


def _suits_every_head(mask: ir.Value) -> bool:
    return mask.shape is not None and (len(mask.shape) < 3 or mask.shape[-3] == 1)


def _heads(x: ir.Value) -> int | None:
    fits = rank(x) == 4 and x.dtype == ir.DataType.FLOAT and not is_constant(x)
    return x.shape[1] if fits and x.shape and isinstance(x.shape[1], int) else None


def score_in_integers(model: ir.Model, names: Collection[str]) -> None:
    build = Builder(model)
    for name, found in find_attentions(model).items():
        if name in names:
            _rewrite(build.before(found.weighing), found)
    remove_unused(model)


def _rewrite(build: Builder, found: Attention) -> None:
    codes, spreads = _key_codes(build, operand(found.product, 1))
    queries = build.op("Mul", operand(found.product, 0), spreads)
    counted = {"num_outputs": found.heads} if build.opset >= 18 else {}
    parts = (
        build.node("Split", x, outputs=found.heads, axis=1, **counted).outputs
        for x in (queries, codes, operand(found.weighing, 1))
    )
    heads = [_one_head(build, found, *head) for head in zip(*parts, strict=True)]
    build.replace(found.weighing.outputs[0], build.op("Concat", *heads, axis=1))


def _key_codes(build: Builder, keys: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each channel fills half of int8, so that no pair overflows. The queries take its spread.

    Its offset adds the same to every score of a row, which Softmax ignores.
    """
    rows = build.op("Flatten", keys, axis=3)  # Reductions along rows are the fast ones.
    lows = build.reduce("ReduceMin", rows, -1)
    spreads = build.op("Sub", build.reduce("ReduceMax", rows, -1), lows)
    spreads = build.op("Max", spreads, _LEAST_SPREAD)
    shares = build.op("Div", build.op("Sub", rows, lows), spreads)
    step, lowest = np.float32(1 / PAIR_LIMIT), np.int8(-PAIR_LIMIT // 2)
    codes, shape = build.op("QuantizeLinear", shares, step, lowest), build.op("Shape", keys)
    leading = build.op("Slice", shape, np.array([0]), np.array([2]))
    by_channel = build.op("Concat", leading, np.array([1, -1]), axis=0)
    return build.op("Reshape", codes, shape), build.op("Reshape", spreads, by_channel)


def _one_head(
    build: Builder, found: Attention, queries: ir.Value, keys: ir.Value, values: ir.Value
) -> ir.Value:
    codes, scale, zero_point = build.node("DynamicQuantizeLinear", queries, outputs=3).outputs
    sums = build.op("MatMulInteger", codes, keys, zero_point, np.int8(0))
    step = build.op("Mul", scale, np.float32(found.factor / PAIR_LIMIT))
    scores = build.op("Mul", build.op("Cast", sums, to=ir.DataType.FLOAT.value), step)
    if found.mask is not None:
        scores = build.op("Add", scores, found.mask)
    return build.op("MatMul", build.op("Softmax", scores, axis=-1), values)
