"""Small networks shaped like real ones, as ``(model, samples)``."""

import numpy as np

from tests.models.traps import IMAGE, Net


def net(seed=0):
    return Net("net", np.random.default_rng(seed))


def between_convs(middle, channels=32, shape=IMAGE):
    """`middle(n, x)` between two convolutions."""
    n = net()
    x = middle(n, n.conv(n.input("x", IMAGE)))
    return n.done(n.conv(x, cin=channels), shape)


def residual_cnn():
    n = net()
    x = n.relu(n.conv(n.input("x", (1, 3, 16, 16)), cin=3))
    for _ in range(2):
        x = n.relu(n.op("Add", x, n.conv(n.relu(n.conv(x)))))
    x = n.op("Flatten", n.op("GlobalAveragePool", x))
    return n.done(n.op("Gemm", x, n.weight(16, 32), n.bias(16), transB=1), (1, 16))


def gelu(n, x):
    erf = n.op("Erf", n.op("Div", x, float(np.sqrt(2))))
    return n.op("Mul", n.op("Mul", x, n.op("Add", erf, 1.0)), 0.5)


def norm(n, x, width, gain=None):
    gain = np.ones(width, np.float32) if gain is None else gain
    return n.op("LayerNormalization", x, gain, n.bias(width))


def language_model(width=128, tokens=48, vocabulary=1024, tied=True):
    """One attention block with a padding mask, between a table and a head that shares it."""
    n = net()
    ids = n.input("ids", ("batch", "tokens"), np.int64)
    mask = n.input("attention_mask", ("batch", "tokens"), np.int64)
    table = n.noise(vocabulary, width)
    x = n.op("Gather", table, ids)

    h = norm(n, x, width)
    query, key, value = (n.dense(h, width, width) for _ in range(3))
    logits = n.op("MatMul", query, n.op("Transpose", key, perm=[0, 2, 1]))
    hidden = n.op("Unsqueeze", n.op("Equal", mask, 0), [1])
    lowest = np.finfo(np.float32).min
    logits = n.op("Add", n.op("Mul", logits, 0.5 * width**-0.5), n.op("Where", hidden, lowest, 0.0))
    mixed = n.op("MatMul", n.op("Softmax", logits, axis=-1), value)
    x = n.op("Add", x, n.dense(mixed, width, width))
    inner = gelu(n, n.dense(norm(n, x, width), width, 2 * width))
    x = n.op("Add", x, n.dense(inner, 2 * width, width))
    head = np.ascontiguousarray(table.T) if tied else n.noise(width, vocabulary)
    y = n.op("MatMul", norm(n, x, width), head, out="logits")

    def feed(_):
        tokens_in = n.rng.integers(vocabulary, size=(1, tokens))
        return {ids: tokens_in, mask: np.ones((1, tokens), np.int64)}

    return n.done(y, ("batch", "tokens", vocabulary), feed)


def one_fragile_layer(loudness=100):
    """Five dense layers. The third reads the small difference of two large, equal inputs."""
    n = net()
    x, large = n.input("x", (16, 32)), n.input("large", (16, 32))
    h = n.dense(n.relu(n.dense(x)))
    both = n.op("Concat", n.op("Add", h, large), large, axis=1)
    w = n.weight(32, 32, axis=1)
    h = n.op("MatMul", both, np.concatenate([w, -w]))
    n.nodes[-1].name = "fragile"
    y = n.dense(n.relu(n.dense(h)))
    return n.done(y, (16, 32), lambda _: {x: n.noise(16, 32), large: loudness * n.noise(16, 32)})


def thin_depthwise(width=16):
    n = net()
    x = n.input("x", (1, width, 16, 16))
    for _ in range(3):
        x = n.relu(n.conv(n.relu(n.conv(x, width, width, group=width)), width, width, k=1))
    return n.done(x, (1, width, 16, 16))
