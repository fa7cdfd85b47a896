"""onnx's reference evaluator, with products that sum in float32 as float16 hardware does.

Every node's result is a real float16 array. numpy's own float16 products would take hours.
"""

from typing import Any

import numpy as np
from onnx.reference.ops.op_conv import Conv
from onnx.reference.ops.op_gemm import Gemm_7
from onnx.reference.ops.op_layer_normalization import LayerNormalization
from onnx.reference.ops.op_matmul import MatMul


def _widened(name: str, operator: Any) -> type:
    def run(self: Any, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        wide = (x.astype(np.float32) if x.dtype == np.float16 else x for x in inputs)
        return tuple(y.astype(inputs[0].dtype) for y in operator._run(self, *wide, **attributes))

    return type(name, (operator,), {"_run": run, "op_domain": ""})


WIDE_SUMS = [
    _widened(x.__name__.split("_")[0], x) for x in (Conv, Gemm_7, MatMul, LayerNormalization)
]
