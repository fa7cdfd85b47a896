"""Cuts a graph where few activations cross."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from quantize_cli.graph.edit import is_op, name_of, sole_reader, subgraphs
from quantize_cli.graph.parts import is_joined
from quantize_cli.graph.types import tensor_types
from quantize_cli.plan.operators import WEIGHTED

BLOCK_BYTES = 128 << 20
"""Of weights. onnxruntime holds a block twice while it packs them."""
_WHOLE_UP_TO = 4  # Blocks. A smaller model runs faster in one session, and fits anywhere.


@dataclass(frozen=True)
class Block:
    model: ir.Model
    """It makes masks and positions for itself, so only activations pass between blocks."""
    passes_on: frozenset[str] = frozenset()
    """What later blocks read of this one and of those before it."""
    rest: Callable[[], ir.Model] | None = None
    """This block and all later ones. None where it is the whole model."""


def is_large(model: ir.Model) -> bool:
    weights = (x for graph in model.graphs() for x in graph.initializers.values())
    return fills_memory(sum(map(_bytes, weights)))


def fills_memory(weight_bytes: int) -> bool:
    return weight_bytes > _WHOLE_UP_TO * BLOCK_BYTES


def cut_for_memory(model: ir.Model) -> list[Block]:
    return cut(model, _weight_bytes, BLOCK_BYTES) if is_large(model) else [Block(model)]


def cut(model: ir.Model, load_of: Callable[[ir.Node], float], load: float) -> list[Block]:
    """Into blocks of about this load. A graph with no place to cut is one block."""
    nodes, types = list(model.graph), tensor_types(model)
    crossing = _crossing(nodes)
    totals = [0, *itertools.accumulate(sum(map(load_of, _within(x))) for x in nodes)]
    widths = {
        place: sum(types[x].is_floating_point() for x in values)
        for place, values in enumerate(crossing)
        if all(x in types and not _is_fused(x) for x in values)
    }
    # Joined files share no activation, and no call feeds two of them.
    borders = [place for place in widths if is_joined(model) and not crossing[place]]
    ends = [0]
    for border in (*borders, len(nodes)):
        if totals[border] > totals[ends[-1]]:
            ends += [*_cuts(ends[-1], border, totals, widths, load), border]
    ends = [0, *ends[1:-1], len(nodes)]
    if len(ends) == 2:
        return [Block(model)]

    places: dict[ir.Node | None, int] = {node: place for place, node in enumerate(nodes)}
    blocks = []
    for start, stop in itertools.pairwise(ends):
        made = [x for x in crossing[stop] if x not in crossing[start]]
        made += [x for x in model.graph.outputs if start <= places.get(x.producer(), 0) < stop]
        if made:
            part = _extracted(model, crossing[start], list(dict.fromkeys(made)), types)
            rest = partial(_extracted, model, crossing[start], list(model.graph.outputs), types)
            blocks.append(Block(part, frozenset(map(name_of, crossing[stop])), rest))
    return blocks


def _cuts(
    start: int, stop: int, totals: Sequence[float], widths: Mapping[int, int], load: float
) -> Iterator[int]:
    while totals[stop] - totals[start] > 1.5 * load:
        sizes = {x: totals[x] - totals[start] for x in widths if totals[x] < totals[stop]}
        sizes = {x: size for x, size in sizes.items() if size >= load / 2}
        if not sizes:
            return
        near = [x for x, size in sizes.items() if size <= 1.5 * load] or [min(sizes)]
        yield (start := min(near, key=lambda x: (widths[x], abs(sizes[x] - load), -x)))


def _crossing(nodes: Sequence[ir.Node]) -> list[list[ir.Value]]:
    """Before each node, and after the last: the activations that are made and still to be read."""
    last = {x: place for place, node in enumerate(nodes) for x in _reads(node)}
    crossing: list[list[ir.Value]] = [[]]
    for place, node in enumerate(nodes):
        is_active = any(x.op_type in WEIGHTED for x in _within(node))
        is_active = is_active or not set(crossing[-1]).isdisjoint(_reads(node))
        alive = (*crossing[-1], *(node.outputs if is_active else ()))
        crossing.append([x for x in alive if last.get(x, 0) > place])
    return crossing


def _is_fused(value: ir.Value) -> bool:
    """Whether it lies inside what the runtime makes one kernel of."""
    source, reader = value.producer(), sole_reader(value)
    is_finished = reader is None or reader.op_type in WEIGHTED
    is_layer = source is not None and source.op_type in WEIGHTED
    return is_op(source, "QuantizeLinear", "DequantizeLinear") or (is_layer and not is_finished)


def _extracted(
    model: ir.Model,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    types: Mapping[ir.Value, ir.DataType],
) -> ir.Model:
    graph = ir.convenience.extract(model.graph, [*model.graph.inputs, *inputs], outputs)
    ports = zip(
        (*graph.inputs, *graph.outputs), (*model.graph.inputs, *inputs, *outputs), strict=True
    )
    for own, original in ports:
        if original.producer() is not None and original in types:
            own.type = ir.TensorType(types[original])
    for unread in [x for x in graph.inputs if not (x.uses() or x.is_graph_output())]:
        graph.inputs.remove(unread)
    functions = [function.clone() for function in model.functions.values()]
    return ir.Model(graph, ir_version=model.ir_version, functions=functions)


def _within(node: ir.Node) -> list[ir.Node]:
    return [node, *(x for body in subgraphs(node) for x in body.all_nodes())]


def _reads(node: ir.Node) -> list[ir.Value]:
    return [x for inner in _within(node) for x in inner.inputs if x is not None]


def _weight_bytes(node: ir.Node) -> int:
    return sum(_bytes(x) for x in node.inputs if x is not None)


def _bytes(value: ir.Value) -> int:
    """As the CPU holds it, which widens floats of 16 bits."""
    tensor = value.const_value
    is_half = (
        tensor is not None and tensor.dtype.is_floating_point() and tensor.dtype.bitwidth == 16
    )
    return 0 if tensor is None else tensor.nbytes << is_half
