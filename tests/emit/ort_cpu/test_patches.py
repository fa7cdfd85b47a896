import numpy as np
import pytest

from tests.harness import optimized_op_types, outputs_of, run, sqnr_db
from tests.models.networks import net


@pytest.fixture(autouse=True)
def integers_however_small(monkeypatch):
    monkeypatch.setattr("quantize_cli.stages.search.fastest", lambda start, *_: start)


def patches_into_tokens(kernel=(4, 4), has_bias=True, then_conv=False, size=("h", "w")):
    """One loud channel, which no later layer reads, would set the step of the Conv's output."""
    n = net()
    weight, reader = n.weight(32, 3, *kernel), n.weight(32, 32, axis=1)
    weight[0], reader[0] = 30 * weight[0], 0
    x = n.op(
        "Conv", n.input("x", ("batch", 3, *size)), weight, *[n.bias(32)] * has_bias, strides=kernel
    )
    x = n.conv(x) if then_conv else x
    x = n.op("Transpose", n.op("Reshape", x, [0, 32, -1]), perm=[0, 2, 1])
    y = n.op("MatMul", n.op("Atan", x), reader)
    return n.done(y, ("batch", "tokens", 32), lambda _: {"x": n.noise(1, 3, 24, 24)})


@pytest.mark.parametrize(
    "options", [{}, {"has_bias": False}, {"kernel": (12, 3)}, {"size": (24, 24)}], ids=str
)
def test_patches_are_multiplied_in_integers_and_not_rounded(options, tmp_path):
    case = patches_into_tokens(**options)
    dense, conv = (run(case, effort="fast", form=x) for x in ("standard", "qdq"))
    assert dense.precisions == ["int8"] * 2 and "Conv" not in dense.op_types
    assert optimized_op_types(dense.model, tmp_path).count("MatMulIntegerToFloat") == 2
    assert dense.sqnr_db() > max(30, conv.sqnr_db() + 10)


@pytest.mark.parametrize("shape", [(3, 3, 8, 40), (1, 3, 23, 26), (2, 3, 4, 7)])
def test_other_sizes_lose_what_fills_no_patch_as_in_a_conv(shape):
    done = run(patches_into_tokens(), effort="fast")
    feeds = [{"x": np.random.default_rng(0).standard_normal(shape, np.float32)}]
    exact, found = (outputs_of(x, feeds)[0][0] for x in (done.source, done.model))
    assert "Conv" not in done.op_types and exact.shape == found.shape
    assert sqnr_db(exact, found) > 30


def test_patches_that_an_integer_conv_reads_stay_a_conv():
    done = run(patches_into_tokens(then_conv=True), effort="fast")
    assert done.kernels[:2] == ["QLinearConv"] * 2
