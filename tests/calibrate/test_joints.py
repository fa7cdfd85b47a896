import numpy as np
import pytest
from onnx import numpy_helper

from tests.harness import run
from tests.models.networks import IMAGE, net


def branches(first, gain=1.0, also_read=False):
    """A Concat of `first(n, conv)`, a gain, and a ReLU branch."""
    n = net()
    x = n.input("x", IMAGE)
    a = first(n, n.op("Conv", x, np.float32(gain) * n.weight(32, 32, 1, 1)))
    y = n.conv(n.op("Concat", a, n.relu(n.conv(x)), axis=1), cin=64)
    return n.done(n.op("Add", y, n.conv(a)) if also_read else y, IMAGE)


def copied(case):
    """For each input of the Concat, whether it has the output's scale and zero point."""
    done = run(case, effort="fast")
    graph = done.model.graph
    values = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    (concat,) = (node for node in graph.node if node.op_type == "Concat")
    (after,) = (node for node in graph.node if concat.output[0] in node.input)
    before = [next(node for node in graph.node if x in node.output) for x in concat.input]
    assert set(done.kernels) == {"QLinearConv"}
    assert done.sqnr_db() > 25
    return [all(values[x.input[i]] == values[after.input[i]] for i in (1, 2)) for x in before]


def relu(n, x):
    return n.relu(x)


@pytest.mark.parametrize("gain", [1, 0.05])
def test_what_only_a_concat_reads_is_made_at_its_scale(gain):
    assert copied(branches(relu, gain)) == [True, True]


def test_a_small_tensor_keeps_its_finer_scale_for_another_reader():
    assert copied(branches(relu, 0.05, also_read=True)) == [False, True]


def test_a_relu_keeps_the_range_that_does_its_work():
    assert copied(branches(lambda n, x: x)) == [True, False]
