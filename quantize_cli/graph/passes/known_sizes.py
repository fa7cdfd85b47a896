"""Replaces arithmetic on shapes by constants, wherever inference knows its result.

Exporters work out each Reshape's target, and attention's scale, from Shape nodes on every run. As
constants they cost no nodes, and the runtime can fold the scale into the product beside it.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, constant, input_at, is_constant, is_op
from quantize_cli.graph.passes.shapes import Extent, proven_sizes
from quantize_cli.graph.rewrite import become_constants, nodes_of, operand

_ROUNDS = 3
"""Once heads are split into fixed sizes, inference knows the Reshape that joins them too."""
_COPY = 0
"""In a Reshape's target: the input's size on the same axis."""


def fold_known_sizes(model: ir.Model) -> None:
    if not any(nodes_of(model, "Shape")):
        return
    for _ in range(_ROUNDS):
        sizes = proven_sizes(model)
        if not any([_fold_readings(model, sizes), _fix_targets(model, sizes)]):
            break


def _fold_readings(model: ir.Model, sizes: Mapping[ir.Value, list[Extent]]) -> bool:
    """A fixed size becomes a constant, and a free one is read once only."""
    readings: dict[object, ir.Value] = {}
    changed = False
    for node in nodes_of(model, "Shape", "Gather", "Slice"):
        shape = node if is_op(node, "Shape") else operand(node, 0).producer()
        if shape is None or not is_op(shape, "Shape") or operand(shape, 0) not in sizes:
            continue
        listed = sizes[operand(shape, 0)][attribute(shape, "start") : attribute(shape, "end")]
        read, result = _read(node, np.array(listed, object)), node.outputs[0]
        if read is None or result.is_graph_output() or None in read.flat:
            continue
        if all(isinstance(size, int) for size in read.flat):
            become_constants(node, [read.astype(np.int64)])
            changed = True
        elif node is not shape:
            first = readings.setdefault((node.graph, read.shape, *read.flat), result)
            changed |= first is not result and bool(result.uses())
            if first is not result:
                result.replace_all_uses_with(first)
    return changed


def _fix_targets(model: ir.Model, sizes: Mapping[ir.Value, list[Extent]]) -> bool:
    build, alike, changed = Builder(model), _broadcast_together(model, sizes), False
    for node in nodes_of(model, "Reshape"):
        before, after = sizes.get(operand(node, 0)), sizes.get(node.outputs[0])
        if not before or not after or is_constant(node.inputs[1]):
            continue
        target = _constant_target(before, after)
        if target is None and {len(before), len(after)} == {3, 4}:
            # Of sizes that broadcast together one may be 1, but then this would not split or
            # join the heads of each token.
            guess = _constant_target(*([alike(size) for size in x] for x in (before, after)))
            target = guess if guess and guess[:2] == [_COPY] * 2 and all(guess[2:]) else None
        if target is not None:
            node.replace_input_with(1, build.before(node).const(np.array(target, np.int64)))
            node.attributes.pop("allowzero", None)
            changed = True
    return changed


def _broadcast_together(
    model: ir.Model, sizes: Mapping[ir.Value, list[Extent]]
) -> Callable[[Extent], Extent]:
    """Gives one symbol for all that meet in a sum or product. Inference makes a new one there."""
    joined: dict[Extent, Extent] = {}

    def alike(size: Extent) -> Extent:
        while size in joined:
            size = joined[size]
        return size

    for node in nodes_of(model, "Add", "Sub", "Mul", "Div", "Where", "MatMul"):
        shapes = [sizes.get(x, [])[::-1] for x in (*node.outputs, *node.inputs) if x is not None]
        for axis in range(2 * is_op(node, "MatMul"), len(shapes[0])):
            met = [alike(x[axis]) for x in shapes if axis < len(x) and isinstance(x[axis], str)]
            joined |= {size: met[-1] for size in met if size != met[-1]}
    return alike


def _constant_target(before: Sequence[Extent], after: Sequence[Extent]) -> list[int] | None:
    """Copies for the leading axes that the Reshape keeps, then fixed sizes. There is never a -1,
    which an empty tensor would leave undecided."""
    kept = 0
    while kept < min(len(before), len(after)) and _keeps_next(before[kept:], after[kept:]):
        kept += 1
    total, rest = _product(before[kept:]), after[kept:]
    known = [size for size in rest if isinstance(size, int)]
    if len(known) < len(rest) and not (total and len(known) == len(rest) - 1 and all(known)):
        return None
    fixed = [x if isinstance(x, int) else (total or 0) // math.prod(known) for x in rest]
    return [_COPY] * kept + fixed if all(fixed) else None


def _keeps_next(before: Sequence[Extent], after: Sequence[Extent]) -> bool:
    same_size = before[0] is not None and before[0] == after[0]
    return same_size or (_product(before[1:]) or -1) == _product(after[1:])


def _product(sizes: Sequence[Extent]) -> int | None:
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if len(known) == len(sizes) else None


def _read(node: ir.Node, sizes: np.ndarray) -> np.ndarray | None:
    """What a Shape node, or a Gather or Slice of one, gives."""
    if is_op(node, "Shape"):
        return sizes
    first, last = constant(input_at(node, 1)), constant(input_at(node, 2))
    if first is None:
        return None
    if is_op(node, "Gather"):
        in_range = np.all((first >= -len(sizes)) & (first < len(sizes)))
        return np.asarray(sizes[first], object) if in_range else None
    steps = np.ones(1) if input_at(node, 4) is None else constant(input_at(node, 4))
    if last is None or steps is None or steps.tolist() != [1] or first.size != 1:
        return None
    return sizes[first.item() : last.item()]
