"""A float16 model as a float32 one that rounds after every node, as float16 hardware does.

onnxruntime's CPU provider has few float16 kernels. It computes whole stretches in float32, where
nothing overflows, and would pass a model that gives NaN on a GPU.
"""

from collections.abc import Callable
from functools import partial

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


def round_trip(build: Builder, x: ir.Value) -> ir.Value:
    return build.op("Cast", build.op("Cast", x, to=_HALF.value), to=ir.DataType.FLOAT.value)


def with_float16_rounding(
    model: ir.Model, inside: Callable[[Builder, ir.Node], None] = lambda *_: None
) -> ir.Model:
    """`inside` adds to each float16 node what it loses before its result is rounded."""
    if not computes_in_half(model):
        return model
    rounded = model.clone()
    name_everything(rounded)
    halves = [x for x, kind in tensor_types(rounded).items() if kind == _HALF and x.producer()]
    compute_in_float32(rounded)
    build = Builder(rounded)
    nodes = dict.fromkeys(node for x in halves if x.dtype != _HALF and (node := x.producer()))
    for node in nodes:  # First, while each still has its own neighbours.
        inside(build, node)
    for value in halves:
        if (producer := value.producer()) is not None and value.dtype != _HALF:
            build.after(producer).intercept(value, partial(round_trip, build))
    return rounded
