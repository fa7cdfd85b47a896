"""Blocks whose width can be pruned, as ``(model, samples)``."""

import numpy as np
from onnx import helper

from tests.models.networks import gelu, net, norm

WIDTH, HEADS, SIZE, INNER, TOKENS = 32, 4, 8, 64, 20
SHAPE = ("batch", "tokens", WIDTH)


def split(n, x, count, **attributes):
    outputs = [f"{x}_{place}" for place in range(count)]
    n.nodes.append(helper.make_node("Split", [x], outputs, f"split_{x}", **attributes))
    return outputs


def heads(n, x, count=HEADS):
    return n.op("Transpose", n.op("Reshape", x, [0, 0, count, SIZE]), perm=[0, 2, 1, 3])


def attend(n, q, k, v, bias=None):
    scores = n.op("Mul", n.op("MatMul", q, n.op("Transpose", k, perm=[0, 1, 3, 2])), 0.2)
    scores = scores if bias is None else n.op("Add", scores, bias)
    mixed = n.op("Transpose", n.op("MatMul", n.op("Softmax", scores), v), perm=[0, 2, 1, 3])
    return n.dense(n.op("Reshape", mixed, [0, 0, WIDTH]))


def attention(n, x, bias=None):
    return attend(n, *(heads(n, n.dense(x)) for _ in "qkv"), bias)


def split_attention(n, x):
    """GPT-2's."""
    return attend(n, *(heads(n, y) for y in split(n, n.dense(x, cout=3 * WIDTH), 3, axis=2)))


def stacked_attention(n, x):
    """timm's."""
    stacked = n.op("Reshape", n.dense(x, cout=3 * WIDTH), [0, 0, 3, HEADS, SIZE])
    stacked = n.op("Transpose", stacked, perm=[2, 0, 3, 1, 4])
    return attend(n, *(n.op("Gather", stacked, place, axis=0) for place in range(3)))


def grouped_attention(n, x):
    def shared():
        two = n.op("Unsqueeze", heads(n, n.dense(x, cout=2 * SIZE), 2), [2])
        return n.op("Reshape", n.op("Expand", two, [1, 1, 2, 1, 1]), [0, HEADS, -1, SIZE])

    return attend(n, heads(n, n.dense(x)), shared(), shared())


def biased_attention(n, x):
    """Two layers share a bias for each head and position, as T5's and MPNet's do."""
    length = n.op("Slice", n.op("Shape", x), [1], [2])
    bias = n.op("Slice", n.noise(HEADS, 1, 64), [0], length, [2])
    return attention(n, n.op("Add", x, attention(n, x, bias)), bias)


def mlp(n, x):
    return n.dense(gelu(n, n.dense(x, cout=INNER)), INNER)


def gated(n, gate, value):
    inner = n.op("Mul", n.op("Mul", gate, n.op("Sigmoid", gate)), value)
    return n.op("MatMul", inner, n.weight(INNER, WIDTH, axis=1))


def gated_mlp(n, x):
    return gated(n, n.dense(x, cout=INNER), n.dense(x, cout=INNER))


def split_mlp(n, x):
    return gated(n, *split(n, n.dense(x, cout=2 * INNER), 2, axis=-1))


def sliced_mlp(n, x):
    both = n.dense(x, cout=2 * INNER)
    return gated(n, *(n.op("Slice", both, [at], [at + INNER], [-1]) for at in (0, INNER)))


def scaled_mlp(n, x):
    """DINOv2's."""
    return n.op("Mul", mlp(n, x), n.noise(WIDTH))


def normed_mlp(n, x):
    """Its norm reads all the channels together."""
    return n.dense(norm(n, n.dense(x, cout=INNER), INNER), INNER)


def bottleneck(n, x):
    return n.conv(n.relu(n.conv(n.relu(n.conv(x, cout=INNER, k=1)), INNER)), k=1)


def grouped_bottleneck(n, x):
    middle = n.conv(n.relu(n.conv(x, cout=INNER, k=1)), INNER, INNER, group=8)
    return n.conv(n.relu(middle), INNER, k=1)


def inverted_residual(n, x):
    """With a squeeze and an excitation."""
    wide = n.op("HardSwish", n.conv(x, cout=INNER, k=1))
    wide = n.relu(n.conv(wide, INNER, INNER, group=INNER))
    gate = n.conv(n.relu(n.conv(n.op("GlobalAveragePool", wide), INNER, 8, k=1)), 8, INNER, k=1)
    return n.conv(n.op("Mul", wide, n.op("Sigmoid", gate)), INNER, k=1)


CONVOLUTIONAL = bottleneck, grouped_bottleneck, inverted_residual


def residual(block, count=48):
    n, is_conv = net(), block in CONVOLUTIONAL
    x = n.input("x", ("batch", WIDTH, "height", "width") if is_conv else SHAPE)
    y = n.op("Add", x, block(n, x))
    model, _ = n.done(y, ("batch", WIDTH, "height", "width") if is_conv else SHAPE, lambda _: {})
    size = (1, WIDTH, 8, 8) if is_conv else (1, TOKENS, WIDTH)
    return model, [{x: n.noise(*size)} for _ in range(count)]


def with_twins(n, x, inner, distinct):
    """An MLP in which only so many channels differ from each other."""
    first = np.tile(n.weight(WIDTH, distinct, axis=1), inner // distinct)
    hidden = gelu(
        n, n.op("Add", n.op("MatMul", x, first), np.tile(n.bias(distinct), inner // distinct))
    )
    return n.dense(hidden, inner)


def classifier(distinct=32, inner=256, count=200, tokens=TOKENS, layers=2, seed=0, repeats=1):
    """An encoder whose MLPs have as much to spare as `distinct` leaves. Its classes lie apart."""
    n = net()
    x = n.input("x", SHAPE)
    for _ in range(layers):
        x = n.op("Add", x, attention(n, norm(n, x, WIDTH)))
        x = n.op("Add", x, with_twins(n, norm(n, x, WIDTH), inner, distinct))
    y = n.dense(n.op("ReduceMean", x, axes=[1], keepdims=0), cout=4, out="logits")
    model, _ = n.done(y, ("batch", 4), lambda _: {})
    centres, n.rng = n.noise(8, WIDTH), np.random.default_rng(seed + 1)
    noises = (np.tile(n.noise(1, tokens // repeats, WIDTH), (repeats, 1)) for _ in range(count))
    return model, [{"x": centres[place % 8] + noise} for place, noise in enumerate(noises)]
