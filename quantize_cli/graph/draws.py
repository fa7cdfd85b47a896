"""Replaces a model's random numbers by fixed ones, so that two models can be compared."""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, input_at, is_op, remove_unused
from quantize_cli.graph.passes.shapes import infer_shapes
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.rewrite import remove
from quantize_cli.numerics.tensors import Array

_NORMAL = ("RandomNormal", "RandomNormalLike")
_RANDOM = (*_NORMAL, "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_TABLE = 65521  # The draws repeat after this many. A prime, so that no two rows are alike.
_OPSET = 13


def draws_numbers(model: ir.Model) -> bool:
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    return any(is_op(node, *_RANDOM) for body in bodies for node in body.all_nodes())


def with_fixed_draws(model: ir.Model) -> ir.Model:
    """A copy in which the nth random node gives the same numbers as in any other such copy."""
    if not draws_numbers(model):
        return model
    is_plain = not model.functions and model.opset_imports.get("", 0) >= _OPSET
    fixed = model.clone() if is_plain else prepare(model, _OPSET, rewrite=False)
    remove_unused(fixed)
    infer_shapes(fixed)
    builder = Builder(fixed)
    nodes = [node for node in fixed.graph.all_nodes() if is_op(node, *_RANDOM)]
    for place, node in enumerate(nodes):
        rng = np.random.default_rng(place)
        drawn = _drawn(builder.before(node), node, rng)
        builder.replace(node.outputs[0], builder.op("Cast", drawn, to=_result_type(node).value))
        remove(node)
    return fixed


def _drawn(builder: Builder, node: ir.Node, rng: np.random.Generator) -> ir.Value:
    def number(name: str, default: float) -> float:
        return float(attribute(node, name, default))

    if is_op(node, "Multinomial"):
        # The largest of the logits plus Gumbel noise is a draw from their Softmax.
        logits = builder.op("Cast", node.inputs[0], to=ir.DataType.FLOAT.value)
        logits = builder.op("Unsqueeze", logits, np.array([1]))
        copies = builder.op("Tile", logits, np.array([1, attribute(node, "sample_size", 1), 1]))
        noise = _table(builder, rng.gumbel(size=_TABLE), builder.op("Shape", copies))
        return builder.op("ArgMax", builder.op("Add", copies, noise), axis=2, keepdims=0)
    like = input_at(node, 0)
    shape = (
        builder.op("Shape", like)
        if like
        else builder.const(np.array(attribute(node, "shape"), np.int64))
    )
    if is_op(node, *_NORMAL):
        return _table(builder, rng.normal(number("mean", 0), number("scale", 1), _TABLE), shape)
    uniform = _table(builder, rng.uniform(number("low", 0), number("high", 1), _TABLE), shape)
    if is_op(node, "Bernoulli"):
        return builder.op("Less", uniform, builder.op("Cast", like, to=ir.DataType.FLOAT.value))
    return uniform


def _table(builder: Builder, numbers: Array, shape: ir.Value) -> ir.Value:
    count = builder.op("ReduceProd", shape, keepdims=0)
    places = builder.op("Range", np.int64(0), count, np.int64(1))
    drawn = builder.op(
        "Gather", numbers.astype(np.float32), builder.op("Mod", places, np.int64(_TABLE))
    )
    return builder.op("Reshape", drawn, shape)


def _result_type(node: ir.Node) -> ir.DataType:
    usual = ir.DataType.INT32 if is_op(node, "Multinomial") else node.outputs[0].dtype
    return ir.DataType(attribute(node, "dtype", usual or ir.DataType.FLOAT))
