"""What each kind of node needs when an axis loses positions. `kept` is true at the others."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, constant, name_of
from quantize_cli.graph.rewrite import assign, is_shared, operand
from quantize_cli.numerics.tensors import Array
from quantize_cli.prune.lengths import integers, resize
from quantize_cli.prune.probe import Probe


def cut_input(index: int, axis: int, build: Builder, node: ir.Node, kept: Array) -> None:
    """A constant shrinks. What is computed for other nodes too is gathered."""
    value, places = operand(node, index), np.flatnonzero(kept)
    if (values := constant(value)) is None:
        node.replace_input_with(index, build.before(node).op("Gather", value, places, axis=axis))
    elif is_shared(value):
        own = build.before(node).const(values.take(places, axis), name_of(value))
        node.replace_input_with(index, own)
    else:
        assign(value, values.take(places, axis))


def set_target(probe: Probe, axis: int, build: Builder, node: ir.Node, kept: Array) -> None:
    resize(build, node, probe, {axis: int(kept.sum())})


def set_count(name: str, build: Builder, node: ir.Node, kept: Array) -> None:
    node.attributes[name] = ir.AttrInt64(name, int(kept.sum()))


def set_sizes(sizes: Sequence[int], build: Builder, split: ir.Node, kept: Array) -> None:
    pieces = np.split(kept, np.cumsum(sizes)[:-1])
    split.attributes.pop("num_outputs", None)
    split.resize_inputs(2)
    split.replace_input_with(1, build.before(split).const(integers(*map(np.sum, pieces))))


def set_bounds(span: slice, build: Builder, node: ir.Node, kept: Array) -> None:
    for index, end in enumerate(span.indices(len(kept))[:2], 1):
        node.replace_input_with(index, build.before(node).const(integers(kept[:end].sum())))
