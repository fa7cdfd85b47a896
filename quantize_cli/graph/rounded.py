"""A float16 model as a float32 one that rounds after every node, as float16 hardware does.

onnxruntime's CPU provider has few float16 kernels. It computes whole stretches in float32, where
nothing overflows, and would pass a model that gives NaN on a GPU.
"""

import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, is_op
from quantize_cli.graph.passes.float32 import compute_in_float32
from quantize_cli.graph.passes.names import name_everything
from quantize_cli.graph.types import tensor_types

_HALF = ir.DataType.FLOAT16


def computes_in_half(model: ir.Model) -> bool:
    casts = (x for x in model.graph.all_nodes() if is_op(x, "Cast"))
    fed = any(value.dtype == _HALF for value in model.graph.inputs)
    return fed or any(attribute(node, "to") == _HALF for node in casts)


def with_float16_rounding(model: ir.Model) -> ir.Model:
    if not computes_in_half(model):
        return model
    rounded = model.clone()
    name_everything(rounded)
    halves = [x for x, kind in tensor_types(rounded).items() if kind == _HALF and x.producer()]
    compute_in_float32(rounded)
    build = Builder(rounded)

    def round_trip(x: ir.Value) -> ir.Value:
        return build.op("Cast", build.op("Cast", x, to=_HALF.value), to=ir.DataType.FLOAT.value)

    for value in halves:
        if (node := value.producer()) is not None and value.dtype != _HALF:
            build.after(node).intercept(value, round_trip)
    return rounded
