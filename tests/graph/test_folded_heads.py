import numpy as np
import pytest
from onnx import TensorProto, helper

from quantize_cli.plan.attention import find_attentions
from tests.graph.support import net, only, op_counts, prepared

HEADS, SIZE = 4, 8
SIZES = [(1, 1), (2, 4), (3, 5), (4, 4)]


def attention(between=None, sizes=SIZES, axis=2, groups=HEADS, shows_maps=False):
    """As BART is exported. `between` changes the scores while they have an axis of heads."""
    n, is_fixed = net(), len(sizes) == 1
    x = n.input("x", (*(sizes[0] if is_fixed else ("batch", "tokens")), HEADS * SIZE))
    batch, tokens = (n.op("Gather", n.op("Shape", x), [index]) for index in (0, 1))
    rows = n.op("Mul", batch, [groups])

    def reshaped(value, *target):
        return n.op("Reshape", value, n.op("Concat", *target, axis=0))

    def folded():
        split = reshaped(n.op("MatMul", x, n.weight(32, 32, axis=1)), batch, [-1], [HEADS, SIZE])
        return reshaped(n.op("Transpose", split, perm=[0, 2, 1, 3]), rows, [-1], [SIZE])

    scores = n.op("MatMul", folded(), n.op("Transpose", folded(), perm=[0, 2, 1]))
    if between:
        apart = between(n, reshaped(scores, batch, [HEADS], tokens, tokens), x)
        scores = reshaped(apart, rows, tokens, tokens)
    weights = n.op("Softmax", scores, axis=axis)
    if shows_maps:
        maps = reshaped(weights, batch, [HEADS], tokens, tokens)
        weights = reshaped(maps, rows, tokens, tokens)
    heads = reshaped(n.op("MatMul", weights, folded()), batch, [HEADS], tokens, [SIZE])
    y = reshaped(n.op("Transpose", heads, perm=[0, 2, 1, 3]), batch, tokens, [HEADS * SIZE])
    proto, _ = n.done(y, None, lambda _: {})
    if shows_maps:
        proto.graph.output.append(helper.make_tensor_value_info(maps, TensorProto.FLOAT, None))
    return prepared((proto, [{"x": n.noise(*at, HEADS * SIZE)} for at in sizes]))


def masked(n, scores, x):
    hidden = n.op("Greater", n.op("ReduceMean", x, axes=[2], keepdims=0), np.float32(0))
    mask = n.op("Where", n.op("Unsqueeze", hidden, [1, 2]), np.float32(-1e4), np.float32(0))
    return n.op("Add", scores, mask)


@pytest.mark.parametrize("sizes", [SIZES, [(2, 5)]])
@pytest.mark.parametrize("between", [None, masked])
def test_folded_heads_become_a_plain_attention(between, sizes):
    model = attention(between, sizes)
    (found,) = find_attentions(model).values()
    assert (found.heads, found.mask is None) == (HEADS, between is None)
    counts = op_counts(model)
    assert (counts["Reshape"], counts["Transpose"], counts["Shape"]) == (4, 4, 0)


def test_maps_that_are_an_output_come_straight_from_the_softmax():
    model = attention(shows_maps=True)
    assert only(model, "Softmax").outputs[0] is model.graph.outputs[1]
    assert not find_attentions(model)


@pytest.mark.parametrize(
    "how",
    [
        {"axis": 1},
        {"groups": HEADS // 2},
        {"between": lambda n, scores, _: n.op("Transpose", scores, perm=[1, 0, 2, 3])},
    ],
)
def test_what_only_looks_like_folded_heads_is_left(how):
    assert len(only(attention(**how), "Softmax").outputs[0].shape) == 3
