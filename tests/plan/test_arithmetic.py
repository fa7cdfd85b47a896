import numpy as np
import pytest

from tests.harness import run
from tests.models.networks import net
from tests.models.traps import IMAGE, ROWS


def expectation_over_bins(n):
    """As YOLOv8 turns 16 bins into a distance."""
    bins = n.op("Softmax", n.conv(n.input("x", IMAGE), 32, 16), axis=1)
    return n.op("Conv", bins, np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1))


def homography(n):
    return n.op("MatMul", n.dense(n.dense(n.input("x", ROWS)), 32, 3), n.weight(3, 3))


def anchors(n):
    best = n.op("ArgMax", n.dense(n.input("x", ROWS), 32, 512), axis=1)
    return n.op("Gather", 640 * np.abs(n.noise(512, 4)), best)


def fourier_features(n):
    points = n.dense(n.dense(n.input("x", ROWS)), 32, 3)
    return n.op("Sin", n.op("Mul", n.op("MatMul", points, n.weight(3, 128)), 6.28))


@pytest.mark.parametrize("build", [expectation_over_bins, homography, anchors, fourier_features])
def test_positions_and_coordinates_stay_exact_and_the_learned_layers_do_not(build):
    n = net()
    *learned, last = run(n.done(build(n), None), effort="fast", form="qdq").precisions
    assert (set(learned), last) == ({"int8"}, "float")
