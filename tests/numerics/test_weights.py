import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest

from quantize_cli.numerics.weights import (
    PAIR_LIMIT,
    WeightFormat,
    dequantize,
    fit_grid,
    round_nearest,
    summed_pairs,
)
from quantize_cli.plan.layers import Weight
from quantize_cli.rounding.bias_correction import round_for_rows
from quantize_cli.rounding.gptq import round_with_feedback
from quantize_cli.runtime.processor import kernels_saturate
from tests.harness import outputs_of

SAFE = WeightFormat(pair_safe=True)


def parse(text):
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)


def correlated_rows(rng, groups, count, depth):
    mixing = rng.normal(size=(groups, 4, depth))
    rows = rng.normal(size=(groups, count, 4)) @ mixing + 0.1 * rng.normal(
        size=(groups, count, depth)
    )
    return rows.astype(np.float32)


def largest_pair_sum(codes, positions):
    second = np.flatnonzero(summed_pairs(codes.shape[1], positions))
    return np.abs(codes[:, second].astype(int) + codes[:, second - 1]).max()


@pytest.mark.parametrize(("side", "may_be_joined"), [(3, True), (7, True), (16, False)])
def test_only_a_stem_s_weights_are_safe_in_every_pairing(side, may_be_joined):
    assert summed_pairs(3 * side**2, side**2)[1:].all() == may_be_joined


@pytest.mark.parametrize("size", [1023, 1024, 1025, 2048, 4097])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("trailing", [(), (2, 2)])
@pytest.mark.parametrize("wide_axis", [0, 1])
def test_per_channel_codes_equal_the_runtime_s(size, axis, trailing, wide_axis):
    shape = (size, 3, *trailing) if wide_axis == 0 else (3, size, *trailing)
    values = np.random.default_rng(size).normal(size=shape).astype(np.float32)
    values[-1, -1] = 50
    np.moveaxis(values, axis, 0)[1] = 0
    weight = Weight(1, ir.Tensor(values), axis, shared=False)
    grid = fit_grid(weight.matrix(), WeightFormat())
    scale = grid.scale.ravel()

    model = parse(
        "g (float[] x, float[n] scale, int8[n] zero) => (int8[] y)"
        f"{{ y = QuantizeLinear<axis = {axis}>(x, scale, zero) }}"
    )
    feed = {"x": values, "scale": scale, "zero": np.zeros(len(scale), np.int8)}
    ((expected,),) = outputs_of(model, [feed])
    assert scale[-1] == np.float32(50) / 127
    assert scale[1] > 0
    assert np.array_equal(weight.from_matrix(round_nearest(weight.matrix(), grid)), expected)


@pytest.mark.parametrize(
    ("channels", "kernel", "groups"), [(3, 3, 1), (8, 1, 1), (5, 3, 2), (1, 5, 1)]
)
@pytest.mark.parametrize("feedback", [False, True])
def test_pair_safe_weights_never_saturate_a_convolution(channels, kernel, groups, feedback):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (16 * groups, 1, 1, 1))
    values = (signs * rng.uniform(0.7, 1, (16 * groups, channels, kernel, kernel))).astype("f")
    weight = Weight(1, ir.Tensor(values), 0, False, groups, convolves=True)
    matrix, positions = weight.matrix(), weight.positions
    grid = fit_grid(matrix, SAFE, positions)
    rows = correlated_rows(rng, groups, 200, matrix.shape[1])
    codes = (
        round_with_feedback(matrix, grid, rows, positions)
        if feedback
        else round_nearest(matrix, grid)
    )
    assert largest_pair_sum(codes, positions) <= PAIR_LIMIT

    sums = codes.astype(int).sum(axis=1).ravel()
    model = parse(
        "g (uint8[] x) => (uint8[] y) <float one = {1}, uint8 zero = {0}, int8 none = {0},"
        " float step = {1}, uint8 middle = {128}>"
        f"{{ y = QLinearConv<group = {groups}>(x, one, zero, w, one, none, step, middle, b) }}"
    )
    # The bias cancels the exact sum, so any saturation shows in the output.
    for name, array in {
        "w": weight.from_matrix(codes),
        "b": (-255 * sums).astype(np.int32),
    }.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.ascontiguousarray(array), name)
        )
    ((y,),) = outputs_of(model, [{"x": np.full((1, channels * groups, 8, 8), 255, np.uint8)}])
    assert (y == 128).all()


@pytest.mark.parametrize("pair_sum", [PAIR_LIMIT, PAIR_LIMIT + 1])
def test_the_pair_limit_is_the_kernel_s_own(pair_sum):
    model = parse(
        "g (uint8[4, 64] a, int8[64, 16] b) => (int32[4, 16] y) { y = MatMulInteger(a, b) }"
    )
    b = np.tile(np.array([[64], [pair_sum - 64]], np.int8), (32, 16))
    ((y,),) = outputs_of(model, [{"a": np.full((4, 64), 255, np.uint8), "b": b}])
    exact = (y == 255 * 32 * pair_sum).all()
    assert exact == (pair_sum == PAIR_LIMIT or not kernels_saturate())


@pytest.mark.parametrize("form", [SAFE, WeightFormat(4, block=16), WeightFormat(per_tensor=True)])
@pytest.mark.parametrize(("depth", "positions"), [(70, 1), (45, 9), (1301, 1), (1296, 9)])
def test_error_feedback_lowers_the_output_error_within_the_grid(form, depth, positions):
    rng = np.random.default_rng(depth)
    matrix = rng.normal(size=(1, depth, 12)).astype(np.float32)
    rows = correlated_rows(rng, 1, 1200, depth)
    grid = fit_grid(matrix, form, positions)
    nearest, fed = (
        round_nearest(matrix, grid),
        round_with_feedback(matrix, grid, rows[:, :1000], positions),
    )

    def error(codes):
        return np.square(rows[:, 1000:] @ (dequantize(codes, grid) - matrix)).sum()

    _, low, high = grid.rows(np.arange(depth), slice(None))
    assert error(fed) < error(nearest) / 2
    assert ((low <= fed) & (fed <= high)).all()
    assert not form.pair_safe or largest_pair_sum(fed, positions) <= PAIR_LIMIT


def rounded_for(rows, **changes):
    matrix = np.random.default_rng(1).normal(size=(1, rows.shape[2], 64)).astype(np.float32)
    grid = fit_grid(matrix, SAFE)
    settings = {"positions": 1, "by_row": False, "has_bias": True, "feedback": round_with_feedback}
    rounding = round_for_rows(matrix, grid, rows, quantize_input=np.asarray, **settings | changes)
    return rounding, dequantize(rounding.codes, grid) - matrix


def test_bias_correction_removes_the_mean_error():
    rows = (5 + np.random.default_rng(0).normal(size=(1, 800, 32))).astype(np.float32)
    rounding, slip = rounded_for(rows, feedback=None)
    before = (rows @ slip).mean(axis=1)
    assert np.abs(before + rounding.bias_change).max() < 0.05 * np.abs(before).max()


def test_refinements_that_do_not_help_on_other_rows_are_dropped():
    rng = np.random.default_rng(0)
    fitted_to, judged_on = 5 + correlated_rows(rng, 1, 700, 32), rng.normal(size=(1, 100, 32))
    rounding, _ = rounded_for(np.concatenate([fitted_to, judged_on], axis=1).astype(np.float32))
    assert not rounding.used_feedback
    assert rounding.bias_change is None
