"""Finds a transformer's residual streams, as far as a rotation would pass through them unseen.

Sums, factors for a whole token and an RMS norm's division are the same in any rotated basis.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, input_at, is_op, made_by, name_of, scalar
from quantize_cli.graph.rewrite import float_constant, operand
from quantize_cli.plan.layers import Layer

Use = tuple[ir.Node, int]
_FUSED_NORMS = {
    # The place of the gain. The inputs before it are summed.
    "SimplifiedLayerNormalization": 1,
    "RMSNormalization": 1,
    "SkipSimplifiedLayerNormalization": 2,
}
_SUM = 3  # The output in which the last of them returns that sum.
_BY_VALUE = ("Add", "Mul", "Div", "Sqrt", "Reciprocal", "Pow", "Cast", "Max")


@dataclass
class Residual:
    values: set[ir.Value] = field(default_factory=set)
    writers: list[ir.Node] = field(default_factory=list)
    """Dense layers and tables."""
    readers: list[ir.Node] = field(default_factory=list)
    """Dense layers."""
    biases: list[Use] = field(default_factory=list)
    gains: list[Use] = field(default_factory=list)
    """Each norm's. What follows one is no longer in the stream."""
    entries: list[Use] = field(default_factory=list)
    """Where a value comes in that no weight can rotate."""
    is_sealed: bool = True
    """Whether nothing else reads it."""


def streams_of(model: ir.Model, layers: Mapping[str, Layer]) -> Iterator[Residual]:
    seen: set[ir.Value] = set()
    for node in list(model.graph.all_nodes()):
        is_norm = _gain_place(node) is not None or _is_mean_square(node)
        if is_norm and (start := operand(node, 0)) not in seen and _is_inner(start, layers):
            stream = _grown(start, layers, backwards=True)
            seen |= stream.values
            yield stream


def after_gain(node: ir.Node, layers: Mapping[str, Layer]) -> Residual:
    """What reads a norm's result."""
    return _grown(node.outputs[0], layers, backwards=False)


def _grown(start: ir.Value, layers: Mapping[str, Layer], backwards: bool) -> Residual:
    stream, pending, joined = Residual(), [start], set[ir.Node]()

    def join(node: ir.Node) -> None:
        if node in joined:
            return
        joined.add(node)
        place = _gain_place(node)
        stream.gains += [(node, place)] if place is not None else []
        pending.extend(node.outputs[:1] if place is None else node.outputs[_SUM:])
        for index in _carried(node):
            if _is_inner(value := operand(node, index), layers) or value is start:
                pending.append(value)
            else:
                (stream.biases if float_constant(value) else stream.entries).append((node, index))

    while pending:
        if (value := pending.pop()) in stream.values:
            continue
        stream.values.add(value)
        stream.is_sealed &= not value.is_graph_output()
        if backwards and (source := value.producer()) is not None:
            stream.writers.append(source) if source.name in layers else join(source)
        for node, index in value.uses():
            is_layer = node.name in layers and layers[name_of(node)].kind == "dense" and index == 0
            is_lone = (
                len(_carried(node)) == 1 and _gain_place(node) is None and not is_op(node, "Add")
            )
            if is_layer:
                stream.readers.append(node)
            elif index in _carried(node) and (backwards or is_lone):
                join(node)
            elif not (is_op(node, "Shape") or _is_mean_square(node)):
                stream.is_sealed = False
    return stream


def _is_inner(value: ir.Value, layers: Mapping[str, Layer]) -> bool:
    """Whether it can be made in a rotated basis at no cost."""
    if (node := value.producer()) is None:
        return False
    if node.name in layers:
        layer = layers[name_of(node)]
        return layer.kind in ("dense", "table") and len(layer.weight.shape) == 2
    return value.index() == _SUM if _gain_place(node) is not None else bool(_carried(node))


def _carried(node: ir.Node) -> tuple[int, ...]:
    """The inputs whose channels the node treats all alike, or gives a gain."""
    if (place := _gain_place(node)) is not None:
        return (1 - place,) if is_op(node, "Mul") else tuple(range(place))
    if is_op(node, "Add"):
        return () if any(_is_for_a_token(x) for x in node.inputs) else (0, 1)
    if is_op(node, "Mul", "Div"):
        sides = (0, 1) if is_op(node, "Mul") else (0,)
        return tuple(side for side in sides if _is_for_a_token(node.inputs[1 - side]))[:1]
    if is_op(node, "Slice", "Gather"):  # As where only the last token's logits are wanted.
        axes = constant(input_at(node, 3)) if is_op(node, "Slice") else [attribute(node, "axis", 0)]
        shape = operand(node, 0).shape
        return (0,) if axes is not None and list(axes) == [1] and len(shape or "BTC") == 3 else ()
    is_same = is_op(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT
    return (0,) if is_same or is_op(node, "Identity") else ()


def _gain_place(node: ir.Node) -> int | None:
    if is_op(node, "Mul"):
        vectors = (
            n
            for n in (0, 1)
            if (x := float_constant(node.inputs[n])) and len(x.shape) == 1 < x.size
        )
        return next(vectors, None)
    place = _FUSED_NORMS.get(node.op_type)
    is_plain = place and attribute(node, "axis", -1) == -1 and not any(node.inputs[place + 1 :])
    return place if is_plain and float_constant(node.inputs[place or 0]) else None


def _is_mean_square(node: ir.Node) -> bool:
    is_square = is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    is_square = is_square or (is_op(node, "Pow") and scalar(node.inputs[1]) == 2)
    return is_square and all(map(_reduces_channels, node.outputs[0].consumers()))


def _reduces_channels(node: ir.Node | None) -> bool:
    if node is None or not is_op(node, "ReduceMean", "ReduceSum"):
        return False
    axes = attribute(node, "axes", constant(input_at(node, 1)))
    return axes is not None and list(axes) == [-1] and attribute(node, "keepdims", 1) == 1


def _is_for_a_token(value: ir.Value | None) -> bool:
    """Whether it has one number for all the channels."""
    if value is None or scalar(value) is not None or _reduces_channels(value.producer()):
        return True
    if value.shape is not None and len(value.shape) and isinstance(value.shape[-1], int):
        return value.shape[-1] == 1
    node = made_by(value, *_BY_VALUE)
    # A sum of two tensors may be the stream itself, whose history is long.
    is_short = node is not None and any(scalar(x) is not None for x in node.inputs[-2:])
    is_short = is_short or (node is not None and len(node.inputs) == 1)
    return node is not None and is_short and all(map(_is_for_a_token, node.inputs))
