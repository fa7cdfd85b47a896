"""Copies of a model whose outputs are its inner tensors, those in subgraphs included."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import (
    Builder,
    attribute,
    is_op,
    name_of,
    remove_unused,
    subgraphs,
    values_by_name,
)

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def with_taps(
    model: ir.Model, tensors: Iterable[str], keep_outputs: bool = False
) -> tuple[ir.Model, dict[str, str]]:
    """The tapped model, and the output that shows each float tensor.

    A tensor in a branch that was not taken comes out empty. One in a Loop or Scan comes out flat,
    with the values of every iteration. One in another kind of subgraph, or absent, gets no output.
    """
    tapped = model.clone()
    values, builder = values_by_name(tapped), Builder(tapped)
    owners = {body: node for node in tapped.graph.all_nodes() for body in subgraphs(node)}
    taps: dict[str, str] = {}
    for name in tensors:
        value = values.get(name)
        while value is not None and value.graph is not tapped.graph:
            assert isinstance(value.graph, ir.Graph)
            owner = owners[value.graph]
            value = _lift(value, value.graph, owner, builder)
            # Lifting moves a Loop's names from one of its outputs to the next.
            values |= {name_of(output): output for output in owner.outputs}
        if value is not None:
            taps[name] = name_of(value)
    own = list(tapped.graph.outputs) if keep_outputs else []
    tapped.graph.outputs.clear()
    tapped.graph.outputs.extend(dict.fromkeys([*own, *(values[name] for name in taps.values())]))
    for value in tapped.graph.outputs:
        value.type = value.type or _FLOAT
    remove_unused(tapped)
    return tapped, taps


def _lift(value: ir.Value, body: ir.Graph, owner: ir.Node, builder: Builder) -> ir.Value | None:
    """Carry a tensor out of one subgraph."""
    if is_op(owner, "If"):
        for branch in subgraphs(owner):
            shown = value if branch is body else np.zeros(0, np.float32)
            branch.outputs.append(_typed(builder.at_end(branch).op("Identity", shown)))
        return _add_output(owner, len(owner.outputs), builder)
    if is_op(owner, "Loop"):
        return _lift_from_loop(value, body, owner, builder)
    if is_op(owner, "Scan"):
        body.outputs.append(_typed(_flat(value, builder.at_end(body))))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in owner.attributes:
                owner.attributes[name] = ir.AttrInt64s(name, [*attribute(owner, name), 0])
        return _add_output(owner, len(owner.outputs), builder)
    return None


def _lift_from_loop(value: ir.Value, body: ir.Graph, loop: ir.Node, builder: Builder) -> ir.Value:
    """A growing loop-carried tensor: unlike a scan output, it lets the shape vary by iteration."""
    carried = len(body.inputs) - 2
    so_far = _typed(ir.Value(name=builder.fresh("t")))
    body.inputs.append(so_far)
    joined = builder.at_end(body).op("Concat", so_far, _flat(value, builder), axis=0)
    body.outputs.insert(1 + carried, _typed(joined))
    # Through Compress, so that shape inference does not fix the length at zero.
    empty = builder.before(loop).op("Compress", np.zeros(1, np.float32), np.zeros(1, bool), axis=0)
    loop.resize_inputs(carried + 3)
    loop.replace_input_with(carried + 2, empty)
    return _add_output(loop, carried, builder)


def _add_output(node: ir.Node, index: int, builder: Builder) -> ir.Value:
    """A new output at `index`. Those after it move up one place."""
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = builder.fresh("t")
    for place in range(len(node.outputs) - 1, index, -1):
        builder.replace(node.outputs[place - 1], node.outputs[place])
    node.outputs[index].shape = None
    return _typed(node.outputs[index])


def _flat(value: ir.Value, builder: Builder) -> ir.Value:
    return builder.op("Reshape", value, np.array([-1], np.int64))


def _typed(value: ir.Value) -> ir.Value:
    value.type = _FLOAT
    return value
