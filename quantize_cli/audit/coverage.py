"""How many of a model's weights are quantized, whatever operator holds them."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from quantize_cli.graph.edit import all_values

_LEAST_WEIGHT = 64  # Smaller constants are settings, or too few to matter.


@dataclass(frozen=True)
class Coverage:
    quantized: int
    in_float: Counter[str]
    """Weights that are still floats, by the operator that reads them."""

    @property
    def share(self) -> float | None:
        total = self.quantized + self.in_float.total()
        return self.quantized / total if total else None


def coverage_of(model: ir.Model) -> Coverage:
    quantized, in_float = 0, Counter[str]()
    for value in all_values(model):
        tensor, readers = ir.convenience.get_const_tensor(value), value.consumers()
        if tensor is None or not readers or tensor.size < _LEAST_WEIGHT:
            continue
        if sum(size > 1 for size in tensor.shape.numpy()) < 2 or _is_scale(value):
            continue  # Biases, norms and scales are meant to stay floats.
        if tensor.dtype.is_floating_point() and tensor.dtype.bitwidth > 8:
            in_float[f"{readers[0].domain}.{readers[0].op_type}".lstrip(".")] += tensor.size
        elif (
            tensor.dtype not in (ir.DataType.BOOL, ir.DataType.STRING)
            and tensor.dtype.bitwidth <= 8
        ):
            quantized += tensor.size
    return Coverage(quantized, in_float)


def _is_scale(value: ir.Value) -> bool:
    return all(index and node.op_type == "DequantizeLinear" for node, index in value.uses())
