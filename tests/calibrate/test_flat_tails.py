"""No level is spent on values that the activation after a tensor does not tell apart."""

import numpy as np
import pytest

from quantize_cli.calibrate.statistics import Statistics
from tests.emit.ort_cpu.test_hard_activations import SPELLINGS
from tests.harness import run
from tests.models.networks import gelu, net
from tests.models.traps import IMAGE


def silu(n, x):
    return n.op("Mul", x, n.op("Sigmoid", x))


def with_dead_channels(activation, offsets=(0, -200), shows_input=False):
    n = net()
    weight, bias = n.weight(32, 32, 1, 1), np.resize(np.float32(offsets), 32)
    x = n.op("Conv", n.input("x", IMAGE), weight, bias, out="before")
    if shows_input:
        n.output(x, IMAGE)
    return n.done(n.conv(activation(n, x)), IMAGE)


def range_of(done):
    (found,) = (x for x in done.result.tensors if x.name == "before")
    return found


@pytest.mark.parametrize("method", ["auto", "kl", "mse"])
@pytest.mark.parametrize(
    ("activation", "lowest"),
    [
        (silu, -7),
        (gelu, -4),
        (SPELLINGS["operator"], -3),
        (SPELLINGS["gated"], -3),
        (SPELLINGS["spelled out"], -3),
        (SPELLINGS["gate alone"], -0.4 / 0.3),
        (lambda n, x: n.op("Sigmoid", x), -10),
        (lambda n, x: n.op("Tanh", x), -4),
    ],
)
def test_a_range_ends_where_its_activation_is_flat(activation, lowest, method):
    case = with_dead_channels(activation)
    done, whole = (run(case, effort="fast", method=x) for x in (method, "minmax"))
    assert range_of(done).low == pytest.approx(lowest, rel=0.03)
    assert range_of(done).minimum == range_of(whole).low < -200
    assert done.sqnr_db() > max(whole.sqnr_db() + 8, 28)


@pytest.mark.parametrize(
    "case",
    [
        with_dead_channels(lambda n, x: n.op("Add", x, silu(n, x))),
        with_dead_channels(lambda n, x: n.op("Add", x, gelu(n, x))),
        with_dead_channels(lambda n, x: n.op("Mul", x, n.op("Tanh", x))),
        with_dead_channels(silu, shows_input=True),
        with_dead_channels(lambda n, x: n.op("Sigmoid", x), offsets=(-30, -200)),
    ],
    ids=["skip", "skip past gelu", "other gate", "output", "all in the tail"],
)
def test_a_tail_that_matters_is_kept(case):
    assert range_of(run(case, effort="fast")).low < -190


def test_sixteen_bits_tell_a_tail_apart():
    assert range_of(run(with_dead_channels(silu), effort="fast", activations="int16")).low < -200


def test_clamped_statistics_are_those_of_the_clamped_values():
    values = np.random.default_rng(0).normal(0, 5, 9000).astype(np.float32)
    found = Statistics.of(values).clamped(-3, 20)
    assert (found.minimum, found.maximum) == (-3, values.max())
    assert found.bins[found.span].sum() == found.bins.sum() == 9000
    assert found.bins[found.span.start] == (values < -3 + 2.0**found.exponent).sum()
