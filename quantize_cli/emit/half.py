"""Makes a written model compute in float16, behind the same inputs and outputs."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.decoder import is_cache
from quantize_cli.graph.accelerators import soften_masks
from quantize_cli.graph.edit import Builder, is_op, name_of, remove_unused
from quantize_cli.graph.passes.interface import hand_over_output
from quantize_cli.graph.types import tensor_types
from quantize_cli.numerics.half import MASK
from quantize_cli.plan.half import data_floats, half_nodes

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def compute_in_float16(
    model: ir.Model,
    layers: Collection[str],
    kept: Collection[str],
    unsafe: Collection[str],
    halves_cache: bool = False,
) -> list[str]:
    """`kept` are nodes, and `unsafe` tensors, that stay float32. Returns the nodes so held back."""
    soften_masks(model, MASK)
    types = tensor_types(model)
    pasts, presents = _cache_of(model, unsafe) if halves_cache else ([], [])
    readers = {name_of(node) for past in pasts for node in past.consumers()}
    half, wide = half_nodes(model, types, {*layers, *readers}, kept, unsafe)
    if not all(present.producer() in half for present in presents):
        pasts, presents = [], []
    halves = {x for node in half for x in node.outputs if types.get(x) == _FLOAT}
    halves.update(pasts)
    build, converted = Builder(model), dict[tuple[ir.Value, object], ir.Value]()

    def in_other_type(value: ir.Value, reader: ir.Node) -> ir.Value:
        source = value.producer()
        widened = source.inputs[0] if source is not None and is_op(source, "Cast") else None
        if widened is not None and types.get(widened) == _HALF:
            return widened
        tensor = value.const_value
        key = value, reader.graph if tensor is None else None
        if key not in converted and tensor is not None:
            assert isinstance(value.graph, ir.Graph)
            halved = tensor.numpy().astype(np.float16)
            converted[key] = build.at_end(value.graph).const(halved, name_of(value))
        elif key not in converted:
            to = _FLOAT if value in halves else _HALF
            converted[key] = build.before(reader).op("Cast", value, to=to.value)
        return converted[key]

    for node in list(model.graph.all_nodes()):
        wanted = {index for index, _ in data_floats(node, types)} if node in half else set()
        if is_op(node, "Shape") and node.inputs[0] in pasts:
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and (index in wanted) != (value in halves):
                node.replace_input_with(index, in_other_type(value, node))
    for graph in model.graphs():
        for value in dict.fromkeys(x for x in graph.outputs if x in halves and x not in presents):
            widened = build.at_end(graph).op("Cast", value, to=_FLOAT.value)
            hand_over_output(build, graph, value, widened)
    for value in halves:
        value.type = ir.TensorType(_HALF)
    remove_unused(model)
    return list(map(name_of, wide))


def _cache_of(model: ir.Model, unsafe: Collection[str]) -> tuple[list[ir.Value], list[ir.Value]]:
    """Its inputs and its outputs, if all can be float16. A loader gives them all one type."""
    pasts = [x for x in model.graph.inputs if is_cache(name_of(x).rpartition("/")[2])]
    presents = [
        x for x in model.graph.outputs if name_of(x).rpartition("/")[2].startswith("present")
    ]
    fits = all(x.dtype == _FLOAT and x.name not in unsafe for x in (*pasts, *presents))
    return (pasts, presents) if fits and pasts and presents else ([], [])
