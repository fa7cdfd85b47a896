import numpy as np

from tests.harness import run
from tests.models.networks import net, norm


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
