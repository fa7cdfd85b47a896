"""Single layers, on which an imitation and the runtime that it imitates can be compared."""

import numpy as np
import onnx

from tests.models.networks import net

WIDE_LAYERS = {
    "pointwise": ("Conv", (1, 32, 8, 8), (16, 32, 1, 1), {}),
    "dense": ("Conv", (1, 32, 8, 8), (16, 32, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    "depthwise": ("Conv", (1, 16, 8, 8), (16, 1, 3, 3), {"pads": [1] * 4, "group": 16}),
    "strided depthwise": ("Conv", (1, 16, 9, 9), (16, 1, 3, 3), {"strides": [2, 2], "group": 16}),
    "one-dimensional": ("Conv", (1, 32, 20), (16, 32, 3), {}),
    "transposed": ("ConvTranspose", (1, 32, 4, 4), (32, 16, 3, 3), {}),
    "Gemm": ("Gemm", (24, 32), (16, 32), {"transB": 1}),
    "MatMul": ("MatMul", (1, 24, 32), (32, 16), {}),
}


def wide_layer(name, dtype=np.uint16):
    """From codes to codes. The input uses little of its range, which makes the sums small."""
    n, (op_type, shape, sizes, attributes) = net(), WIDE_LAYERS[name]
    scales = n.rng.uniform(0.005, 0.01, () if op_type == "MatMul" else 16).astype("f")
    x_zero, y_zero = (dtype(share * np.iinfo(dtype).max) for share in (0.45, 0.49))
    step, codes = np.float32(1 / 1024), n.rng.integers(-127, 128, sizes, np.int8)
    axis = {"axis": int(op_type == "ConvTranspose")}
    inputs = [
        n.op("DequantizeLinear", n.input("x", shape, dtype), step, x_zero),
        n.op("DequantizeLinear", codes, scales, np.zeros_like(scales, np.int8), **axis),
    ]
    if op_type != "MatMul":
        bias = n.rng.integers(-3000, 3000, 16, np.int32)
        inputs.append(n.op("DequantizeLinear", bias, step * scales, 0 * bias, axis=0))
    y = n.op(op_type, *inputs, out="sum", **attributes)
    n.output(n.op("QuantizeLinear", y, np.float32(1.7e-4), y_zero, out="y"), None, dtype)
    feed = {"x": (x_zero + x_zero / 100 * n.noise(*shape)).astype(dtype)}
    return onnx.shape_inference.infer_shapes(_model(n, 21)), feed


HALF_LAYERS = {
    "short": ("MatMul", (32, 64), (64, 64), None, {}),
    "long": ("MatMul", (1, 32, 1536), (1536, 64), None, {}),
    "bias first": ("Gemm", (32, 384), (384, 64), 64, {}),
    "bias last": ("Gemm", (32, 384), (64, 384), 64, {"transB": 1}),
    "dense": ("Conv", (1, 64, 8, 8), (32, 64, 3, 3), 32, {"pads": [1] * 4}),
    "depthwise": ("Conv", (1, 64, 12, 12), (64, 1, 7, 7), 64, {"group": 64}),
    "pool": ("GlobalAveragePool", (1, 32, 80, 80), None, None, {}),
}


def half_layers(dtype=np.float16):
    """All of them side by side, on inputs that are half zeros, as after a ReLU."""
    n, feed = net(), {}

    def rounded(values):
        return values.astype(np.float16).astype(dtype)

    for name, (op_type, shape, sizes, bias, attributes) in HALF_LAYERS.items():
        x = n.input(f"{name} input", shape, dtype)
        feed[x] = rounded(np.maximum(n.noise(*shape), 0))
        weights = [rounded(n.noise(*sizes) / 16)] if sizes else []
        weights += [rounded(n.noise(bias))] if bias else []
        n.output(n.op(op_type, x, *weights, out=name, **attributes), None, dtype)
    return _model(n, 17), feed


def _model(n, opset):
    imports = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(n.graph(), opset_imports=imports, ir_version=10)
