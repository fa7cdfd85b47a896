"""Computes the last layer for the first token alone, where nothing reads the others.

Taking position 0 of an axis commutes with every operator that treats the positions apart, so it
moves back from the outputs until it meets a tensor that is needed whole: the keys and values.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, is_constant, is_op, remove_unused
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.prune.attention import find_attention, unflatten_softmax
from quantize_cli.prune.axes import Link, first_token_axis, links_of
from quantize_cli.prune.lengths import Length, declare, integers, report_original, resize, size_of
from quantize_cli.prune.probe import Probe, probe_model
from quantize_cli.runtime.session import Machine, RunError, Session

_ROUNDING = 1e-3
"""A product of one row sums in another order than one of many; relative to an output's peak."""


def keep_first_token_only(model: ir.Model, feed: Feed, machine: Machine) -> ir.Model | None:
    """A model with the same outputs and a cheaper last layer, or None if there is none."""
    layers = find_attention(model.graph)
    if not layers or _reaches_output_whole(layers[-1].context):
        return None
    try:
        probe = probe_model(model, feed, machine)
        result = model.clone()
        unflatten_softmax(result, probe)
        narrowed = first_token_nodes(result.graph, probe)
        if not any(is_op(node, "MatMul", "Gemm") for node in narrowed):
            return None
        _narrow(result, narrowed, probe)
        outputs = Session(result, machine, "none").run(feed)
    except RunError:  # the saving is optional, and whoever runs the model next reports its faults
        return None
    return result if all(_same(outputs[name], x) for name, x in probe.outputs[0].items()) else None


def _reaches_output_whole(start: ir.Value) -> bool:
    """Whether some path to an output picks no first position. Settles most models unrun."""
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return True
        for node in value.consumers():
            if not is_op(node, "Shape") and first_token_axis(node) is None:
                pending.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)
    return False


def first_token_nodes(graph: ir.Graph, probe: Probe) -> dict[ir.Node, Link]:
    """The nodes whose outputs are only ever read at position 0 of one axis, with that axis."""
    narrowed: dict[ir.Node, Link] = {}
    for node in reversed(graph):
        wanted = {axis for value in node.outputs for axis in _axes_read(value, narrowed, probe)}
        if len(wanted) != 1 or None in wanted:
            continue
        for link in links_of(node, probe):
            if link.kind == "apart" and link.output in wanted and _is_worth_it(node, link, probe):
                narrowed[node] = link
    return narrowed


def _axes_read(value: ir.Value, narrowed: dict[ir.Node, Link], probe: Probe) -> set[int | None]:
    """For each reader, the axis of which it needs position 0 alone, or None if it needs all."""
    dims = probe.dims(value)
    if value.is_graph_output() or not dims:
        return {None} if value.is_graph_output() or value.uses() else set()
    axes: set[int | None] = set()
    for reader, index in value.uses():
        if reader.graph is not value.graph:
            axes.add(None)
        elif reader in narrowed:
            axes.add(narrowed[reader].inputs.get(index))
        elif not is_op(reader, "Shape"):
            axis = first_token_axis(reader) if index == 0 else None
            axes.add(None if axis is None else axis % len(dims))
    return axes


def _is_worth_it(node: ir.Node, link: Link, probe: Probe) -> bool:
    """Shape arithmetic is left alone, and so are weights, which have to stay constants."""
    dims = probe.dims(node.outputs[0]) or ()
    if len(dims) < 2 or link.output is None or max(dims[link.output]) == 1:
        return False
    cuts_constant = any(is_constant(node.inputs[index]) for index in link.inputs)
    return not (cuts_constant and is_op(node, "MatMul", "Gemm"))


def _narrow(model: ir.Model, narrowed: dict[ir.Node, Link], probe: Probe) -> None:
    builder = Builder(model)
    original: dict[ir.Value, dict[int, Length]] = {}
    slices: dict[tuple[ir.Value, int], ir.Value] = {}
    for node in list(model.graph):
        if is_op(node, "Shape") and (value := operand(node, 0)) in original:
            report_original(builder, node, len(probe.dims(value) or ()), original[value])
        link = narrowed.get(node)
        if link is None or link.output is None:
            continue
        for index, axis in link.inputs.items():
            value = operand(node, index)
            if value not in original:
                if (value, axis) not in slices:
                    first = slices[value, axis] = _first(builder.before(node), value, axis)
                    original[first] = {axis: size_of(builder, value, axis)}
                node.replace_input_with(index, slices[value, axis])
        index, axis = next(iter(link.inputs.items()))
        length = original[operand(node, index)][axis]
        original.update({output: {link.output: length} for output in node.outputs})
        resize(builder, node, probe, {link.output: 1})
    remove_unused(model)


def _first(builder: Builder, value: ir.Value, axis: int) -> ir.Value:
    first = builder.op("Slice", value, integers(0), integers(1), integers(axis))
    first.type, first.shape = value.type, value.shape
    declare(first, {axis: 1})
    return first


def _same(result: Array, expected: Array) -> bool:
    if not isinstance(expected, np.ndarray) or result.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(result, expected)
    peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(result, expected, rtol=0, atol=_ROUNDING * peak, equal_nan=True)
