"""Which operator onnxruntime really runs each layer in, read from the graph that it optimized.

Fusions rename nodes and weights freely, so a copy of the model gets a numbered tag for each name.
A kernel then accounts for a layer if it kept the layer's tag, or if the layer lay between the
kernel's output and the nearest values that still exist.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from quantize_cli.graph.edit import all_values, attribute, input_at, name_of
from quantize_cli.graph.maps import set_map_types_aside
from quantize_cli.graph.parts import parts_of
from quantize_cli.numerics.rotation import is_rotation
from quantize_cli.plan.operators import WEIGHTED
from quantize_cli.runtime.session import Machine, RunError, Session
from quantize_cli.support.scratch import ScratchFile

_INT8_COMPUTE = 4
"""The `accuracy_level` at which MatMulNBits quantizes its input instead of restoring weights."""
_TAG = re.compile(r"<#\d+>")


@dataclass(frozen=True)
class Kernel:
    op_type: str
    integer: bool
    """Whether it multiplies integers or, for a table, looks integers up."""


def kernels_of(model: ir.Model, machine: Machine) -> dict[str, Kernel]:
    """The kernel of each layer, by node name. A layer that cannot be traced is left out.

    Raises RunError if onnxruntime does not load the model.
    """
    parts = parts_of(model).values()
    return {name: x for part in parts for name, x in _kernels_of_file(part, machine).items()}


def _kernels_of_file(model: ir.Model, machine: Machine) -> dict[str, Kernel]:
    tagged = model.clone()
    names = {layer: layer.name for layer in layers_of(tagged)}
    originals = _tag(tagged)
    try:
        optimized = _optimize(tagged, machine)
    except RunError as error:
        if "compiled nodes" in str(error):  # The provider's kernels are opaque.
            return {}
        raise RunError(_TAG.sub(lambda tag: originals.get(tag[0], ""), str(error))) from error
    found = _trace(tagged, optimized)
    return {name: _kernel(found[node]) for node, name in names.items() if name and node in found}


def layers_of(model: ir.Model) -> list[ir.Node]:
    """The convolutions, products, recurrent layers and table look-ups, subgraphs included."""
    fixed = constant_values(model)
    return [
        node
        for node in model.graph.all_nodes()
        if node.op_type in WEIGHTED
        and node.outputs[0] not in fixed
        and not any(x is not None and is_rotation(x.const_value) for x in node.inputs)
        and (node.op_type != "Gather" or _is_table(node.inputs[0], fixed))
    ]


def constant_values(model: ir.Model) -> set[ir.Value]:
    """The values that do not depend on the model's inputs."""
    fixed = {value for graph in model.graphs() for value in graph.initializers.values()}
    for node in model.graph.all_nodes():
        has_body = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if not has_body and all(value is None or value in fixed for value in node.inputs):
            fixed.update(node.outputs)
    return fixed


def _is_table(value: ir.Value | None, fixed: set[ir.Value]) -> bool:
    if value not in fixed:
        return False
    while value is not None and value.const_value is None and (source := value.producer()):
        if not source.inputs:
            break
        value = source.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return (
        tensor is not None
        and (tensor.dtype.is_floating_point() or _is_narrow_integer(tensor.dtype))
        and sum(size > 1 for size in tensor.shape.numpy()) >= 2
    )


def _is_narrow_integer(dtype: ir.DataType | None) -> bool:
    return dtype is not None and dtype.is_integer() and dtype.bitwidth <= 8


def _tag(model: ir.Model) -> dict[str, str]:
    """Rename every node and value, and return the old name for each tag."""
    originals: dict[str, str] = {}
    named: list[ir.Node | ir.Value] = [value for value in all_values(model) if value.name]
    for item in dict.fromkeys([*model.graph.all_nodes(), *named]):
        tag = f"<#{len(originals)}>"
        originals[tag], item.name = name_of(item), tag
    return originals


def _optimize(model: ir.Model, machine: Machine) -> ir.Model:
    graph, data = ScratchFile(".onnx"), ScratchFile(".data")
    Session(model, machine, "fused", save_optimized=(graph.path, data.path))
    proto = onnx.load(graph.path, load_external_data=False)
    set_map_types_aside(proto)
    return ir.from_proto(proto)


def _trace(tagged: ir.Model, optimized: ir.Model) -> dict[ir.Node, ir.Node]:
    """For each layer of the tagged model, the node of the optimized one that does its work."""
    layers = {name_of(layer): layer for layer in layers_of(tagged)}
    values = {name_of(value): value for value in all_values(tagged)}
    alive = {values[name] for name in map(name_of, all_values(optimized)) if name in values}
    found = {}
    for kernel in optimized.graph.all_nodes():
        for tag in _TAG.findall(name_of(kernel)):
            if tag in layers and _can_run(kernel, layers[tag]):
                found[layers[tag]] = kernel
    for kernel, name in _results(optimized, set(values) - {""}):
        for node in _absorbed(values[name], alive):
            if name_of(node) in layers and _can_run(kernel, node):
                found.setdefault(node, kernel)
    return found


def _can_run(kernel: ir.Node, layer: ir.Node) -> bool:
    return kernel.op_type in WEIGHTED and (
        WEIGHTED[kernel.op_type].family == WEIGHTED[layer.op_type].family
    )


def _results(optimized: ir.Model, tags: set[str]) -> Iterator[tuple[ir.Node, str]]:
    """Each kernel with the first tagged values after it: its own outputs may be new ones."""
    source: dict[ir.Value | None, ir.Node] = {}
    for node in optimized.graph.all_nodes():
        kernel = node if node.op_type in WEIGHTED else source.get(input_at(node, 0))
        if kernel is None:
            continue
        for value in node.outputs:
            if value.name in tags:
                yield kernel, name_of(value)
            else:
                source[value] = kernel


def _absorbed(result: ir.Value, boundary: set[ir.Value]) -> Iterator[ir.Node]:
    """The nodes between a value and the boundary, which grows so that none is walked twice."""
    pending = [result]
    while pending:
        if node := pending.pop().producer():
            yield node
            fresh = [value for value in node.inputs if value is not None and value not in boundary]
            boundary.update(fresh)
            pending += fresh


def _kernel(node: ir.Node) -> Kernel:
    integer = WEIGHTED[node.op_type].integer
    if node.op_type == "MatMulNBits":
        integer = attribute(node, "accuracy_level") == _INT8_COMPUTE
    elif node.op_type == "Gather" and node.inputs[0] is not None:
        integer = _is_narrow_integer(node.inputs[0].dtype)
    return Kernel(node.op_type, integer)
