"""Which self-attentions can become one integer operator, together with their three projections."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, is_op, name_of
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.attention import PlainAttention, factor_of, find_attentions, projection_of
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.placement import row_of
from quantize_cli.plan.types import Choices, FusedAttention

_HIDDEN = -1e4
_ORDERS = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])


def fusable_attentions(
    model: ir.Model, layers: Mapping[str, Layer], choices: Choices
) -> Iterator[tuple[str, FusedAttention]]:
    static = {
        n for n, x in layers.items() if x.kind == "dense" and choices[n].spec.static_bits == 8
    }
    attentions = find_attentions(model)
    made_by = {
        projection.transpose: layers[name_of(node)]
        for node in (model.graph if attentions else ())
        if node.name in static and (projection := projection_of(node, layers[name_of(node)]))
    }
    for name, attention in attentions.items():
        if fused := _fused(attention, made_by):
            yield name, fused


def _fused(attention: PlainAttention, made_by: Mapping[ir.Node, Layer]) -> FusedAttention | None:
    factor, found = attention.factor, list[Layer]()
    heads = *attention.product.inputs, attention.weighing.inputs[1]
    for value, order in zip(heads, _ORDERS, strict=True):
        step = value.producer() if value else None
        if step and len(found) < 2 and (own := factor_of(step)):
            factor, step = factor * own, operand(step, 0).producer()
        if step is None or step not in made_by or list(attribute(step, "perm")) != order:
            return None
        found.append(made_by[step])
    alike = len({(x.input, x.weight.shape) for x in found}) == 1
    is_own = not any(x.weight.shared or x.follows for x in found)
    if not (alike and is_own and (attention.mask is None or _only_hides(attention.mask))):
        return None
    return FusedAttention(tuple(x.name for x in found), factor)


def _only_hides(mask: ir.Value) -> bool:
    """Whether each value adds nothing or hides its key. The operator takes no other bias."""
    if (values := constant(mask)) is not None:
        return bool(np.all((values == 0) | (values <= _HIDDEN)))
    node = mask.producer()
    if node is None:
        return False
    if is_op(node, "Mul"):
        return any(x is not None and x.max() <= _HIDDEN for x in map(constant, node.inputs))
    if is_op(node, "Where"):
        condition, chosen, other = (operand(node, index) for index in range(3))
        return _only_hides(chosen) and (_only_hides(other) or _is_test_of(condition, other))
    passes = is_op(node, "Cast") or (row_of(node).moves and not is_op(node, "Resize"))
    return passes and _only_hides(operand(node, 0))


def _is_test_of(condition: ir.Value, value: ir.Value) -> bool:
    """Where the condition is the value as a boolean, the value is only taken where it is zero."""
    cast = condition.producer()
    if cast is None or not is_op(cast, "Cast"):
        return False
    return cast.inputs[0] is value or _is_test_of(operand(cast, 0), value)
