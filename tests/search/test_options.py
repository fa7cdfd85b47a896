import numpy as np

from tests.harness import run
from tests.models.networks import gelu, net, norm


def stem_and_blocks(offset):
    """A Conv whose one loud channel, which no later layer reads, sets the step of its output."""
    n = net()
    bias = np.where(np.arange(128) == 0, offset, 0).astype(np.float32)
    frames = n.op("Conv", n.input("x", (1, 4, 32)), n.weight(128, 4, 3), bias, pads=[1, 1])
    x = n.op("Transpose", n.op("Atan", frames), perm=[0, 2, 1])
    for _ in range(2):
        x = n.op("Add", x, n.dense(norm(n, x, 128), 128, 128))
    return n.done(x, (1, 32, 128))


def test_a_stem_computes_in_float_where_that_buys_accuracy():
    done, fast = (run(stem_and_blocks(25), form="qdq", effort=x) for x in ("balanced", "fast"))
    assert (done.precisions, fast.precisions) == (["weights", "int8", "int8"], ["int8"] * 3)
    assert not any(layer.raised for layer in done.result.layers)
    assert done.sqnr_db() > max(32, fast.sqnr_db() + 6)


def test_of_the_per_token_layers_that_a_task_does_not_need_the_cheap_and_telling_one_stays():
    """Every branch has one loud token, and the narrow branch's is by far the loudest."""
    n, shape = net(), (1, 24, 256)
    x, parts = n.input("x", shape), []
    for width, outputs, loudness in ((32, 8, 300), (256, 256, 12), (256, 256, 12)):
        gains = np.where(np.arange(24) == 0, loudness, 1).astype(np.float32)[:, None]
        loud = n.op("Mul", gelu(n, n.dense(x, 256, width)), gains)
        parts.append(n.op("Atan", n.dense(loud, width, outputs)))
    pooled = n.op("ReduceMean", n.op("Concat", *parts, axis=2), axes=[1], keepdims=0)
    case = n.done(n.op("Add", n.dense(pooled, 520, 2), [0.0, 99.0]), (1, 2))
    careful, by_task = (run(case, **x).precisions[1:6:2] for x in ({}, {"task": "classify"}))
    assert "int8" not in careful and by_task == ["per-token", "int8", "int8"]
