"""How each operator carries the axes of its inputs to its outputs.

An axis without a link is one that the operator treats by position, or that nothing is known about.
Tokens are never removed along such an axis.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, input_at, is_op
from quantize_cli.prune.attention import MASK_INPUT, is_causal_operator
from quantize_cli.prune.probe import Dim, Dims, Probe

LinkKind = Literal["apart", "softmax", "product", "pool", "first", "rest"]
"""What happens to the positions along an axis: each is computed apart from the others; they are
normalised together; two inputs are contracted; one is reduced; the first is read; all others are.
"""


@dataclass(frozen=True)
class Link:
    inputs: Mapping[int, int]
    """The axis in each input that has it, by input position. Broadcast inputs are left out."""
    output: int | None
    kind: LinkKind = "apart"


@dataclass(frozen=True)
class _Call:
    node: ir.Node
    inputs: tuple[Dims, ...]
    output: Dims

    def axis(self, default: int) -> int:
        return int(attribute(self.node, "axis", default)) % len(self.inputs[0])

    def aligned(self, axis: int, positions: Iterable[int]) -> Link:
        """The link to an output axis, for inputs that broadcast from the right."""
        back = axis - len(self.output)
        return Link(self.having(back, self.output[axis], positions), axis)

    def having(self, back: int, size: Dim, positions: Iterable[int]) -> dict[int, int]:
        return {
            index: len(dims) + back
            for index in positions
            if len(dims := self.inputs[index]) >= -back and dims[back] == size
        }


def links_of(node: ir.Node, probe: Probe) -> list[Link]:
    rule = _RULES.get(node.op_type) if node.domain == "" else None
    rule = _elementwise if node.op_type in _ACTIVATIONS else rule
    inputs = [() if value is None else probe.dims(value) for value in node.inputs]
    output = probe.dims(node.outputs[0])
    if rule is None or output is None or None in inputs or not any(inputs):
        return []
    call = _Call(node, tuple(dims or () for dims in inputs), output)
    return [link for link in rule(call) if link.inputs]


def first_token_axis(node: ir.Node) -> int | None:
    """The axis, perhaps negative, of which this node reads position 0 and nothing else."""
    if is_op(node, "Gather") and _integers(node, 1) == [0]:
        return int(attribute(node, "axis", 0))
    ranges = slice_ranges(node) if is_op(node, "Slice") else None
    return next((axis for axis, span in (ranges or {}).items() if span == (0, 1, 1)), None)


def _integers(node: ir.Node, index: int) -> list[int] | None:
    """A short constant operand."""
    value = input_at(node, index)
    if value is None or value.const_value is None or value.const_value.size > 8:
        return None
    return [int(x) for x in value.const_value.numpy().ravel()]


def slice_ranges(node: ir.Node) -> dict[int, tuple[int | None, ...]] | None:
    """Start, end and step for each sliced axis; None for what is not constant."""
    axes = _integers(node, 3)
    if input_at(node, 3) is None and (starts := _integers(node, 1)):
        axes = list(range(len(starts)))
    if axes is None:
        return None
    steps = [1] * len(axes) if input_at(node, 4) is None else _integers(node, 4)
    columns = (_integers(node, 1), _integers(node, 2), steps)
    return {axis: tuple(c[i] if c else None for c in columns) for i, axis in enumerate(axes)}


def _elementwise(call: _Call) -> Iterator[Link]:
    for axis in range(len(call.output)):
        yield call.aligned(axis, range(len(call.inputs)))


def _expand(call: _Call) -> Iterator[Link]:
    for axis in range(len(call.output)):
        yield call.aligned(axis, [0])


def _normalization(call: _Call) -> Iterator[Link]:
    for axis in range(call.axis(-1)):
        yield call.aligned(axis, range(len(call.inputs)))


def _softmax(call: _Call) -> Iterator[Link]:
    for axis in range(len(call.output)):
        yield Link({0: axis}, axis, "softmax" if axis == call.axis(-1) else "apart")


def _matmul(call: _Call) -> Iterator[Link]:
    left, right = (len(dims) for dims in call.inputs)
    if min(left, right) < 2:
        return
    rank = len(call.output)
    for axis in range(rank - 2):
        yield call.aligned(axis, [0, 1])
    yield Link({0: left - 2}, rank - 2)
    yield Link({1: right - 1}, rank - 1)
    yield Link({0: left - 1, 1: right - 2}, None, "product")


def _gemm(call: _Call) -> Iterator[Link]:
    bias = call.having(-2, call.output[0], range(2, len(call.inputs)))
    yield Link({0: int(attribute(call.node, "transA", 0)), **bias}, 0)


def _attention(call: _Call) -> Iterator[Link]:
    """Tokens are the last axis but one, with or without an axis for the heads."""
    if is_causal_operator(call.node) or any(call.inputs[MASK_INPUT + 1 :]):
        return
    if any("window" in name and a.value != -1 for name, a in call.node.attributes.items()):
        return
    mask = range(MASK_INPUT, len(call.inputs))
    axis = len(call.output) - 2
    if len(call.node.outputs) == 1:
        yield call.aligned(axis, [0, *mask])
        keys = call.having(-1, call.inputs[1][axis], mask)
        yield Link({1: axis, 2: axis, **keys}, None, "product")


def _transpose(call: _Call) -> Iterator[Link]:
    order = attribute(call.node, "perm", range(len(call.output))[::-1])
    for axis, source in enumerate(order):
        yield Link({0: source}, axis)


def _reshape(call: _Call) -> Iterator[Link]:
    """An axis survives if it keeps its size and the number of elements in front of it."""
    if call.node.op_type == "Squeeze" and input_at(call.node, 1) is None:
        return  # it would also remove an axis that was cut down to one token
    targets = {_place(call.output, axis): axis for axis in range(len(call.output))}
    for axis, size in enumerate(call.inputs[0]):
        target = targets.get(_place(call.inputs[0], axis))
        if target is not None and max(size) > 1:
            yield Link({0: axis}, target)


def _place(dims: Dims, axis: int) -> tuple[Dim, Dim]:
    runs = range(len(dims[axis]))
    return tuple(math.prod(dim[run] for dim in dims[:axis]) for run in runs), dims[axis]


def _concat(call: _Call) -> Iterator[Link]:
    return (link for link in _elementwise(call) if link.output != call.axis(0))


def _split(call: _Call) -> Iterator[Link]:
    return (link for link in _expand(call) if link.output != call.axis(0))


def _slice(call: _Call) -> Iterator[Link]:
    ranges = slice_ranges(call.node)
    if ranges is None:
        return
    spans = {axis % len(call.output): span for axis, span in ranges.items()}
    for axis in range(len(call.output)):
        match spans.get(axis):
            case None:
                yield Link({0: axis}, axis)
            case (0, int(end), 1) if end >= _TO_THE_END:
                yield Link({0: axis}, axis)
            case (0, 1, 1):
                yield Link({0: axis}, None, "first")
            case (1, int(end), 1) if end >= _TO_THE_END:
                yield Link({0: axis}, axis, "rest")


def _gather(call: _Call) -> Iterator[Link]:
    gathered, added = call.axis(0), len(call.inputs[1]) - 1
    for axis in range(len(call.inputs[0])):
        if axis != gathered:
            yield Link({0: axis}, axis if axis < gathered else axis + added)
        elif first_token_axis(call.node) is not None:
            yield Link({0: axis}, None, "first")


def _reduce(call: _Call) -> Iterator[Link]:
    given = constant(input_at(call.node, 1))
    axes = attribute(call.node, "axes", ()) if given is None else given.ravel().tolist()
    rank = len(call.inputs[0])
    reduced = {axis % rank for axis in axes}
    for axis in range(rank if reduced else 0):
        gone = 0 if len(call.output) == rank else sum(other < axis for other in reduced)
        yield Link({0: axis}, None, "pool") if axis in reduced else Link({0: axis}, axis - gone)


_TO_THE_END = 2**31 - 1
_ELEMENTWISE = """Abs Add And Cast Clip Cos Div Elu Equal Erf Exp Gelu Greater GreaterOrEqual
HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mul Neg Not
Or Pow PRelu Reciprocal Relu Selu Sigmoid Sin Softplus Sqrt Sub Sum Swish Tanh Where"""

_ACTIVATIONS = ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")  # Also in onnxruntime's own domain.

_Links: TypeAlias = Callable[[_Call], Iterator[Link]]
_RULES: dict[str, _Links] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("Expand", "CastLike"), _expand),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalization),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"), _reduce),
    "Attention": _attention,
    "Concat": _concat,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}
