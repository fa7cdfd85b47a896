import numpy as np
import pytest

from tests.harness import run
from tests.models.networks import net


def peaky_table():
    """The commonest tokens have one huge value, which the next layer does not read."""
    n = net()
    ids, table, weight = n.input("ids", (1, 16), np.int64), n.noise(4096, 64), n.weight(64, 64)
    table[:8, 0], weight[0] = 200, 0
    y = n.op(
        "MatMul", n.op("Mul", n.op("Gather", table, ids), np.sign(np.arange(64, dtype="f"))), weight
    )
    most = np.resize([8, 4096], (1, 16))
    return n.done(y, (1, 16, 64), lambda _: {ids: n.rng.integers(most)})


@pytest.mark.parametrize("target", ["cpu", "web", "openvino", "tensorrt"])
def test_the_few_rows_that_8_bits_ruin_get_a_second_part_and_the_table_stays_small(target):
    done, plain = run(peaky_table(), target=target), run(peaky_table(), effort="fast")
    assert done.precisions[0] == "two-part"
    # Another target's weights would saturate the fused kernels of a processor without VNNI.
    assert done.sqnr_db(optimize=target != "tensorrt") > 30 and plain.sqnr_db() < 15
    assert done.result.size.ratio > 3.3
