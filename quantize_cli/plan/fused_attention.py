"""Which self-attentions can become one integer operator, together with their three projections."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.attention import SWAP_HEADS, TOKENS_LAST
from quantize_cli.graph.edit import constant, is_op, name_of
from quantize_cli.graph.rewrite import operand
from quantize_cli.plan.attention import PlainAttention, find_attentions, projection_of
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.placement import row_of
from quantize_cli.plan.types import Choices, FusedAttention

_HIDDEN = -1e4
_ORDERS = (SWAP_HEADS, TOKENS_LAST, SWAP_HEADS)


def fusable_attentions(
    model: ir.Model, layers: Mapping[str, Layer], choices: Choices
) -> Iterator[tuple[str, FusedAttention]]:
    static = {name: x for name, x in layers.items() if choices[name].spec.static_bits == 8}
    for name, attention in find_attentions(model).items():
        if fused := _fused(attention, static):
            yield name, fused


def _fused(attention: PlainAttention, layers: Mapping[str, Layer]) -> FusedAttention | None:
    *operands, factor = attention.operands()
    made = (projection_of(x, layers, order) for x, order in zip(operands, _ORDERS, strict=True))
    found = [layers[name_of(projection.layer)] for projection in made if projection]
    alike = len(found) == len(operands) and len({(x.input, x.weight.shape) for x in found}) == 1
    is_own = not any(x.weight.shared or x.follows for x in found)
    if not (alike and is_own and (attention.mask is None or _only_hides(attention.mask))):
        return None
    return FusedAttention(tuple(x.name for x in found), attention.factor * factor)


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
