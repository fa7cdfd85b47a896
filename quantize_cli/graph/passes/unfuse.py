"""Turns onnxruntime's fused float operators back into the standard ones that can be quantized."""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, input_at, rank
from quantize_cli.graph.rewrite import float_constant, follow_with, operand, swap_last_axes

_PARAMETERS = {
    # For each activation, what its fused parameters are called in the standard operator.
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


def unfuse_operators(model: ir.Model) -> None:
    fused = [n for graph in model.graphs() for n in graph if n.domain == "com.microsoft"]
    if not fused:
        return
    build = Builder(model)
    for node in fused:
        if all(float_constant(value) is None for value in node.inputs[:2]):
            continue
        if node.op_type in ("FusedConv", "FusedGemm"):
            _unfuse_activation(build, node)
        elif node.op_type in ("FusedMatMul", "TransposeMatMul"):
            _unfuse_matmul(build, node)


def _unfuse_activation(build: Builder, node: ir.Node) -> None:
    """FusedConv is activation(Conv + Z), and FusedGemm is activation(Gemm)."""
    activation = attribute(node, "activation", "")
    if activation and activation not in _PARAMETERS:
        return
    names = _PARAMETERS.get(activation, ())
    parameters = dict(zip(names, attribute(node, "activation_params", ()), strict=False))
    for name in names:
        if (value := attribute(node, f"activation_{name}")) is not None:
            parameters[name] = value
    if activation == "Clip":
        bounds = (np.array(bound, np.float32) for bound in parameters.values())
        follow_with(build, node, "Clip", *bounds)
    elif activation:
        follow_with(build, node, activation, **parameters)
    if (residual := input_at(node, 3)) is not None:
        follow_with(build, node, "Add", residual)
    node.resize_inputs(2 if input_at(node, 2) is None else 3)
    for name in [name for name in node.attributes if name.startswith("activation")]:
        del node.attributes[name]
    node.domain, node.op_type = "", node.op_type.removeprefix("Fused")


def _unfuse_matmul(build: Builder, node: ir.Node) -> None:
    """FusedMatMul is alpha * A @ B, with either operand's last two axes swapped on request."""
    ranks = {i: rank(operand(node, i)) for i in (0, 1) if attribute(node, f"trans{'AB'[i]}")}
    if attribute(node, "transBatchA") or attribute(node, "transBatchB") or None in ranks.values():
        return
    for index, dims in ranks.items():
        if dims is not None and dims >= 2:
            swapped = build.before(node).op(
                "Transpose", node.inputs[index], perm=swap_last_axes(dims)
            )
            node.replace_input_with(index, swapped)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        follow_with(build, node, "Mul", np.array(alpha, np.float32))
    node.attributes.clear()
    node.domain, node.op_type = "", "MatMul"
