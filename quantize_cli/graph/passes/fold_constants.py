"""Computes once, with onnx's reference operators, whatever depends on constants alone."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, is_constant, is_op, name_of, subgraphs
from quantize_cli.graph.rewrite import become_constants, float_constant, operand
from quantize_cli.graph.store import rewritten
from quantize_cli.numerics.tensors import Array

# Not here: DequantizeLinear, whose input is a weight that is quantized already; random operators;
# and those, such as Resize and Conv, for which the reference loops in Python.
_FOLDABLE = frozenset(
    """
    Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape Cos CumSum Div Einsum Equal Erf Exp
    Expand EyeLike Flatten Floor Gather Gemm Greater GreaterOrEqual Identity LeakyRelu Less
    LessOrEqual Log LogSoftmax LpNormalization MatMul Max Mean Min Mod Mul Neg Not Or Pad Pow
    QuantizeLinear Range Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Round Shape Sigmoid Sign Sin Size Slice Softmax Softplus
    Split Sqrt Squeeze Sub Sum Tanh Tile Transpose Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)
_FREE_BYTES = 4096
"""How much larger a result may be than its inputs, before it is left to the runtime."""


def fold_constants(model: ir.Model) -> None:
    _fold(model.graph, model.opset_imports[""])


def _fold(graph: ir.Graph, opset: int) -> None:
    for node in graph:
        if bodies := subgraphs(node):
            for body in bodies:
                _fold(body, opset)
        elif _is_foldable(node) and (results := _evaluate(node, opset)) is not None:
            inputs = [value for value in node.inputs if value is not None]
            become_constants(node, results)
            _release_unread(inputs)


def _is_foldable(node: ir.Node) -> bool:
    inputs = [value for value in node.inputs if value is not None]
    return (
        node.domain == ""
        and node.op_type in _FOLDABLE
        and all(is_constant(value) and value.dtype != ir.DataType.STRING for value in inputs)
        and attribute(node, "to") != ir.DataType.STRING
        and all(value.name for value in node.outputs)
    )


def _evaluate(node: ir.Node, opset: int) -> Sequence[Array | ir.TensorProtocol] | None:
    """The node's outputs, unless they cannot or should not be stored."""
    if is_op(node, "Transpose") and (weight := float_constant(node.inputs[0])):
        order = attribute(node, "perm") or range(len(weight.shape))[::-1]
        sizes = [weight.shape.numpy()[axis] for axis in order]
        return [rewritten(weight, lambda values: values.transpose(order), sizes)]
    feed = {name_of(v): a for v in node.inputs if v is not None and (a := constant(v)) is not None}
    limit = sum(array.nbytes for array in feed.values()) + _FREE_BYTES
    if is_op(node, "ConstantOfShape", "Expand"):  # known without making the result
        shape = feed[name_of(operand(node, -1))]
        if math.prod(shape.ravel().tolist()) > limit:
            return None
    results = _run_reference(ir.to_proto(node), feed, opset)
    if results is None or sum(result.nbytes for result in results) > limit:
        return None
    return results


def _run_reference(node: onnx.NodeProto, feed: dict[str, Array], opset: int) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator  # slow to import, and many models need none

    types = {
        name: onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(a.dtype), a.shape)
        for name, a in feed.items()
    }
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            graph = onnx.helper.make_graph(
                [node],
                "fold",
                [onnx.helper.make_value_info(name, kind) for name, kind in types.items()],
                [onnx.helper.make_empty_tensor_value_info(name) for name in node.output],
            )
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
            schema = onnx.defs.get_schema(node.op_type, opset)
            imports = [onnx.helper.make_opsetid("", opset)]
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, node, types, opset_imports=imports
            )
            # numpy promotes types where ONNX does not.
            return [
                np.asarray(result, ir.DataType(inferred[name].tensor_type.elem_type).numpy())
                for name, result in zip(node.output, results, strict=True)
            ]
    except Exception:  # whatever the reference cannot compute stays in the graph
        return None


def _release_unread(values: list[ir.Value]) -> None:
    """Drop the steps of a chain as it is folded, so that they do not pile up on disk."""
    for value in values:
        if value.is_initializer() and not value.uses() and not value.is_graph_output():
            assert isinstance(value.graph, ir.Graph)
            del value.graph.initializers[name_of(value)]
