"""Which nodes of a written model compute in float16."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import onnx
import onnx_ir as ir

from quantize_cli.graph.edit import constant, is_op, subgraphs
from quantize_cli.numerics.half import fits_float16
from quantize_cli.plan.placement import row_of

_FLOAT = ir.DataType.FLOAT
_OWN_OPERATORS = {
    *(
        "QMoE",
        "MatMulNBits",
        "GroupQueryAttention",
        "MultiHeadAttention",
        "Attention",
        "RotaryEmbedding",
    ),
    *("LayerNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization"),
    *("SkipSimplifiedLayerNormalization", "Gelu", "BiasGelu", "FastGelu", "QuickGelu"),
}
"""onnxruntime's operators that take float16 for each of their floats."""
_TYPED_BY_ATTRIBUTE = ("Cast", "CastLike", "QuantizeLinear", "EyeLike", "Bernoulli")
_SETTINGS = {"Resize": (1, 2), "Dropout": (1,)}  # Floats that are no data, and stay as they are.
_PASSES_ON_A_GUARD = ("Sqrt", "Pow", "Add", "Max", "Clip", "Abs")
Types = Mapping[ir.Value, ir.DataType]


def half_nodes(
    model: ir.Model,
    types: Types,
    layers: Collection[str],
    kept: Collection[str],
    unsafe: Collection[str],
) -> tuple[set[ir.Node], list[ir.Node]]:
    """Those that do, and those that would but for their values.

    Only `layers` and the nodes between them are candidates. What comes before or beside them is
    arithmetic on shapes, masks and positions, and what follows makes boxes or probabilities.
    """
    nodes, opset = list(model.graph.all_nodes()), model.opset_imports.get("", 1)
    starts = {node for node in nodes if node.name in layers}
    between = _reached(starts, types, forwards=True) & _reached(starts, types, forwards=False)
    able = [x for x in nodes if x in between and x.name not in kept and _can(x, types, opset)]
    guarded = _guarded(nodes, types)
    wide = [
        node
        for node in able
        if node in guarded or any(x is not None and x.name in unsafe for x in _ends(node))
    ]
    half = set(able).difference(wide)
    weights = (x.producer() for node in half for x in node.inputs if x is not None)
    restoring = (x for x in weights if x is not None and is_op(x, "DequantizeLinear"))
    return half | {x for x in restoring if "block_size" in x.attributes} - guarded, wide


def data_floats(node: ir.Node, types: Types) -> Iterator[tuple[int, ir.Value]]:
    for index, value in enumerate(node.inputs):
        is_setting = index in _SETTINGS.get(node.op_type, ())
        if value is not None and types.get(value) == _FLOAT and not is_setting:
            yield index, value


def _ends(node: ir.Node) -> tuple[ir.Value | None, ...]:
    return (*node.inputs, *node.outputs)


def _reached(starts: Iterable[ir.Node], types: Types, forwards: bool) -> set[ir.Node]:
    found, pending = set(starts), list(starts)
    while pending:
        node = pending.pop()
        for value in node.outputs if forwards else node.inputs:
            if value is None or types.get(value) in (ir.DataType.INT64, ir.DataType.BOOL):
                continue
            near = {*value.consumers()} if forwards else {value.producer()}
            fresh = {x for x in near if x is not None} - found
            found |= fresh
            pending += fresh
    return found


def _can(node: ir.Node, types: Types, opset: int) -> bool:
    floats = [index for index, _ in data_floats(node, types)]
    is_typed = all(x in types for x in node.inputs if x is not None)
    if not (floats and is_typed) or subgraphs(node) or node.op_type in _TYPED_BY_ATTRIBUTE:
        return False
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return node.op_type in _OWN_OPERATORS
    schema = onnx.defs.get_schema(node.op_type, opset)
    inputs = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in floats]
    outputs = [
        schema.outputs[min(index, len(schema.outputs) - 1)]
        for index, value in enumerate(node.outputs)
        if value.name and types.get(value, _FLOAT) == _FLOAT
    ]
    follows = {x.type_str for x in outputs} <= {x.type_str for x in inputs}
    return follows and all("tensor(float16)" in x.types for x in inputs)


def _guarded(nodes: list[ir.Node], types: Types) -> set[ir.Node]:
    """Nodes with a constant that does not fit, and on from an epsilon to the division by it."""
    found: set[ir.Node] = set()
    guards: set[ir.Value] = set()
    for node in nodes:
        constants = (constant(value) for _, value in data_floats(node, types))
        misfit = any(x is not None and not fits_float16(x) for x in constants)
        if misfit or not guards.isdisjoint(node.inputs):
            found.add(node)
            # A sum with a tiny bias is no guard, and only a scalar is an epsilon.
            scalars = (constant(x) for x in node.inputs)
            is_guard = not misfit or any(x is not None and x.size == 1 for x in scalars)
            if is_guard and (is_op(node, *_PASSES_ON_A_GUARD) or row_of(node).moves):
                guards.update(node.outputs)
    return found
