import numpy as np
import pytest
from onnx.helper import make_node

from tests.harness import run
from tests.models.networks import net
from tests.models.traps import IMAGE

SPREAD = np.geomspace(0.1, 20, 32).astype(np.float32)


def shifted_relu6(n, x):
    return n.op("Clip", n.op("Add", x, 3.0), 0.0, 6.0)


ACTIVATIONS = {
    "silu": lambda n, x: n.op("Mul", x, n.op("Sigmoid", x)),
    "hard-swish": lambda n, x: n.op("HardSwish", x),
    "hard-sigmoid": lambda n, x: n.op("Mul", n.op("HardSigmoid", x, alpha=1 / 6), x),
    "divided last": lambda n, x: n.op("Div", n.op("Mul", x, shifted_relu6(n, x)), 6.0),
    "divided first": lambda n, x: n.op("Mul", x, n.op("Div", shifted_relu6(n, x), 6.0)),
}


def excited(n, y):
    return n.op("Mul", y(), n.op("Sigmoid", n.op("GlobalAveragePool", n.conv("x", k=1))))


def swapped_halves(n, y):
    n.nodes.append(make_node("Split", [y()], ["left", "right"], axis=1))
    return n.op("Concat", "right", "left", axis=1)


def twice(n, y):
    once = y()
    return n.op("Concat", once, n.op("MaxPool", once, kernel_shape=[3, 3], pads=[1] * 4), axis=1)


JOINS = {
    "plain": (lambda n, y: y(), SPREAD),
    "sum": (lambda n, y: n.op("Add", y(), y()), SPREAD),
    "concat": (lambda n, y: n.op("Concat", y(), y(), axis=1), np.tile(SPREAD, 2)),
    "twice": (twice, np.tile(SPREAD, 2)),
    "split": (swapped_halves, np.roll(SPREAD, 16)),
    "excited": (excited, SPREAD),
}


def uneven(activation="silu", join="plain"):
    """Channels 200 times apart, which a depthwise Conv evens out again."""
    n, (joined, sizes) = net(), JOINS[join]
    x = n.input("x", IMAGE)

    def branch():
        weight = n.noise(32, 32, 1, 1) / 6 * SPREAD[:, None, None, None]
        return ACTIVATIONS[activation](n, n.op("Conv", x, weight))

    weight = np.sign(n.noise(len(sizes), 1, 3, 3)) / sizes[:, None, None, None]
    y = n.op("Conv", joined(n, branch), weight, group=len(sizes), pads=[1] * 4)
    return n.done(y, (1, len(sizes), *IMAGE[2:]))


def assert_equalized(case, **options):
    done, plain = run(case, **options), run(case, effort="fast", **options)
    assert set(done.precisions) == {"int8"}
    # Another target's weights would saturate the fused kernels of a processor without VNNI.
    even, uneven_db = (x.sqnr_db(optimize="target" not in options) for x in (done, plain))
    assert even > max(uneven_db + 12, 24)
    return done


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_uneven_channels_pass_a_gated_activation_in_integer_kernels(activation):
    done = assert_equalized(uneven(activation), form="qdq")
    assert done.kernels == ["QLinearConv"] * 2


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("target", ["vnni", "openvino", "qnn"])
def test_the_factors_follow_the_channels_through_what_joins_them(join, target):
    assert_equalized(uneven(join=join), target=target)


def test_a_model_that_may_end_in_float_compute_gets_no_extra_node():
    assert "equalization" not in run(uneven()).result.refinements
