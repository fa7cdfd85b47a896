"""How many of a model's weights are quantized, whatever operator holds them."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from quantize_cli.graph.edit import all_values, attribute
from quantize_cli.numerics.rotation import is_rotation

_LEAST_WEIGHT = 64  # Smaller constants are settings, or too few to matter.
_PACKED = ("MatMulNBits", "GatherBlockQuantized")
_ANGLES = ("GroupQueryAttention", "RotaryEmbedding")  # Their constants are sines and cosines.


@dataclass(frozen=True)
class Coverage:
    quantized: int
    in_float: Counter[str]
    """Weights that are still floats, by the operator that reads them."""

    @property
    def share(self) -> float | None:
        total = self.quantized + self.in_float.total()
        return self.quantized / total if total else None


def coverage_of(model: ir.Model, source: ir.Model | None = None) -> Coverage:
    """Float16 counts as quantized where the source has none of it."""
    tensors = (x.const_value for x in all_values(source or model))
    is_halved = any(x is not None and x.dtype == ir.DataType.FLOAT16 for x in tensors)
    narrow = 8 if is_halved else 16
    quantized, in_float = 0, Counter[str]()
    for value in all_values(model):
        tensor, readers = ir.convenience.get_const_tensor(value), value.consumers()
        if tensor is None or not readers or tensor.size < _LEAST_WEIGHT:
            continue
        if sum(size > 1 for size in tensor.shape.numpy()) < 2 or _is_scale(value):
            continue  # Biases, norms and scales are meant to stay floats.
        if all(node.op_type in _ANGLES for node in readers) or is_rotation(tensor):
            continue
        if tensor.dtype.is_floating_point() and tensor.dtype.bitwidth > narrow:
            in_float[f"{readers[0].domain}.{readers[0].op_type}".lstrip(".")] += tensor.size
        elif tensor.dtype not in (
            ir.DataType.BOOL,
            ir.DataType.STRING,
        ) and tensor.dtype.bitwidth <= (narrow if tensor.dtype.is_floating_point() else 8):
            bits = (attribute(x, "bits", 4) for x in readers if x.op_type == "MatMulNBits")
            quantized += tensor.size * 8 // next(bits, 8)
    return Coverage(quantized, in_float)


def _is_scale(value: ir.Value) -> bool:
    uses = value.uses()
    if value.dtype == ir.DataType.FLOAT16 and all(node.op_type == "Cast" for node, _ in uses):
        return any(_is_scale(node.outputs[0]) for node, _ in uses)
    packed = any(node.op_type in _PACKED and index >= 2 for node, index in uses)
    return packed or all(index and node.op_type == "DequantizeLinear" for node, index in uses)
