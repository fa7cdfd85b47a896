import numpy as np
import pytest

from quantize_cli.calibrate.methods import METHODS
from quantize_cli.calibrate.thresholds import choose_range, describe, range_sqnr
from quantize_cli.numerics.affine import Grid
from tests.calibrate.summaries import quantized, summarise, tensor, true_sqnr

KINDS = ["normal", "laplace", "relu", "relu6", "gelu", "negative", "softmax", "peaks"]
GRIDS = [Grid(), Grid(8, True), Grid(2), Grid(4, True), Grid(12), Grid(16)]


def ends(samples, method, grid=GRIDS[0], **options):
    found = choose_range(summarise(samples), method, grid, **options)
    return found.low, found.high


@pytest.mark.parametrize(
    ("method", "samples", "expected"),
    [
        ("minmax", [[-1, 2], [0, 6]], (-1, 6)),
        ("minmax", [[3, 6]], (0, 6)),
        ("absmax", [[-1, 2], [0, 6]], (-6, 6)),
        ("absmax", [[0, 6]], (0, 6)),
        ("average", [[-1, 2], [0, 6]], (-1, 4)),
        ("moving-average", [[-1, 2], [0, 6]], (-1, (0.9 * 2 + 6) / 1.9)),
        ("moving-average", [[0, 6], [-1, 2]], (-1, (0.9 * 6 + 2) / 1.9)),
    ],
)
def test_simple_methods_follow_their_definitions(method, samples, expected):
    assert ends(samples, method) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["laplace", "relu"])
@pytest.mark.parametrize("percentile", [90, 99.9, 99.999, 100])
def test_percentile_is_that_of_the_magnitudes(kind, percentile):
    values = tensor(kind)
    low, high = ends(values, "percentile", percentile=percentile)
    expected = np.percentile(np.abs(values), percentile, method="inverted_cdf")
    assert max(-low, high) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("kind", ["laplace", "relu", "gelu", "negative", "softmax"])
def test_the_estimated_sqnr_is_close_to_the_true_one(kind, grid):
    values = tensor(kind)
    statistics = summarise(values)
    for share in 1, 0.4:
        low, high = share * statistics.minimum, share * statistics.maximum
        expected = true_sqnr(values, low, high, grid)
        tolerance = 2 if kind == "softmax" else 0.2
        assert range_sqnr(statistics, low, high, grid) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("grid", [Grid(), Grid(4), Grid(4, True)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_mse_is_as_good_as_a_search_over_the_values_themselves(kind, grid):
    values = tensor(kind, (4, 16000))
    shares = np.linspace(0.3, 1, 15)
    best = max(true_sqnr(values, s * values.min(), s * values.max(), grid) for s in shares)
    assert true_sqnr(values, *ends(values, "mse", grid), grid) > best - 0.1


@pytest.mark.parametrize("kind", ["laplace", "relu"])
def test_emd_is_as_good_as_a_search_over_the_values_themselves(kind):
    values, grid = tensor(kind), Grid(4)

    def moved(low, high):
        after = quantized(values, low, high, grid)
        return abs(after.mean() - values.mean()) + abs(after.std() - values.std())

    best = min(moved(s * values.min(), s * values.max()) for s in np.linspace(0.3, 1, 15))
    assert moved(*ends(values, "emd", grid)) < 1.1 * best


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_pow2_takes_the_best_halving_of_absmax(bits):
    values, grid = tensor("laplace"), Grid(bits, True)
    thresholds = [float(np.abs(values).max()) / 2**k for k in range(4)]
    best = max(thresholds, key=lambda t: true_sqnr(values, -t, t, grid))
    assert ends(values, "pow2", grid) == (-best, best)


@pytest.mark.parametrize("kind", KINDS)
def test_auto_names_its_winner_and_is_near_the_least_error(kind):
    statistics = summarise(tensor(kind))
    found = choose_range(statistics, "auto", Grid())
    assert found.method != "auto"
    assert found == choose_range(statistics, found.method, Grid())
    assert found.sqnr_db > choose_range(statistics, "mse", Grid()).sqnr_db - 0.5


@pytest.mark.parametrize("method", ["auto", "kl", "mse", "percentile"])
def test_a_lopsided_tensor_spends_no_levels_beyond_its_extremes(method):
    values = tensor("gelu")
    low, high = ends(values, method)
    assert values.min() <= low < 0 < 3 < high <= values.max()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("error")
def test_every_method_gives_a_usable_range_for_odd_tensors(method):
    odd = [[], [np.nan], [0, 0], [3], [-2, -2], [0, 1], [1e-45, -1e-44], [1e29, -1e-40, np.inf]]
    for values in odd:
        statistics = summarise([values])
        for grid in Grid(2, True), Grid(5 if method == "kl-mxnet" else 16):
            found = choose_range(statistics, method, grid)
            assert -statistics.peak <= found.low <= 0 <= found.high <= statistics.peak
            assert np.isfinite([found.sqnr_db, *np.ravel(found.kl_curve)]).all()
            assert sum(describe("t", statistics, found).histogram) == statistics.bins.sum()


def test_a_report_holds_a_small_histogram_and_curve():
    values = tensor("relu")
    statistics = summarise(values)
    report = describe("relu", statistics, choose_range(statistics, "kl", Grid()))
    expected = np.histogram(values[values != 0], len(report.histogram), (0, values.max()))[0]
    np.testing.assert_allclose(report.histogram, expected, atol=15)
    assert 16 < len(report.kl_curve) <= 32
    assert list(report.kl_curve) == sorted(report.kl_curve)
