"""A product with a stack of matrices as one dense layer for each, since only those take 4 bits."""

import operator
from collections.abc import Collection
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, name_of, remove_unused
from quantize_cli.graph.rewrite import float_constant, nodes_of, operand
from quantize_cli.graph.store import rewritten

_LEAST_SIDE = 32  # A smaller matrix does not fill a block.


def with_experts_apart(source: ir.Model, kept: Collection[str]) -> ir.Model:
    """The model itself, if it has no such product. `kept` are names or globs of nodes to leave."""
    stacked = [name_of(node) for node in nodes_of(source, "MatMul") if _stack_of(node)]
    names = {x for x in stacked if x not in kept and not any(fnmatchcase(x, y) for y in kept)}
    if not names:
        return source
    model = source.clone()
    build = Builder(model)
    for node in nodes_of(model, "MatMul"):
        if node.name not in names or (stack := _stack_of(node)) is None:
            continue
        count, *shape = stack.shape.numpy()
        every = build.before(node).op("Expand", operand(node, 0), np.array([count, 1, 1]))
        parts = build.node("Split", every, np.ones(count, np.int64), outputs=count, axis=-3).outputs
        products = []
        for expert, part in enumerate(parts):
            weight = build.const(rewritten(stack, operator.itemgetter(expert), shape))
            products.append(build.node("MatMul", part, weight))
            products[-1].name = build.fresh(f"{name_of(node)}/expert_{expert}")
        joined = build.op("Concat", *(x.outputs[0] for x in products), axis=-3)
        build.replace(node.outputs[0], joined)
    remove_unused(model)
    return model


def _stack_of(node: ir.Node) -> ir.TensorProtocol | None:
    weight, x = float_constant(node.inputs[1]), operand(node, 0)
    shape = weight.shape.numpy() if weight else ()
    is_vector = x.shape is not None and len(x.shape) < 2
    return weight if len(shape) == 3 and min(shape[1:]) >= _LEAST_SIDE and not is_vector else None
