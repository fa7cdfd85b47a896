"""`kl_reference.npz` holds histograms, and for each the rows (bin width, bits or groups,
threshold) that Paddle's cal_kl_threshold.py (298c39d) and MXNet's quantization.py (ec36dfe) gave.
"""

import itertools
from pathlib import Path

import numpy as np
import pytest

from quantize_cli.calibrate.distribution import Distribution
from quantize_cli.calibrate.divergence import divergences
from quantize_cli.calibrate.kl import even_bounds, kl_curve
from quantize_cli.calibrate.kl_ports import mxnet_search, paddle_search
from quantize_cli.calibrate.thresholds import choose_range
from quantize_cli.numerics.affine import Grid
from tests.calibrate.summaries import summarise, tensor, true_sqnr

with np.load(Path(__file__).with_name("kl_reference.npz")) as stored:
    REFERENCE = dict(stored)
CASES = sorted({key.split("/")[0] for key in REFERENCE})


def slow_divergence(counts, bounds, filler=0.0):
    first, stop = bounds[0], bounds[-1]
    p = counts[first:stop].astype(float)
    p[0] += counts[:first].sum()
    p[-1] += counts[stop:].sum()
    q = np.zeros_like(p)
    for left, right in itertools.pairwise(bounds):
        group = slice(left - first, right - first)
        if occupied := np.count_nonzero(p[group]):
            q[group] = (p[group] > 0) * counts[left:right].sum() / occupied
    if not q.any():
        return np.inf
    p, q = (np.where(x > 0, x - filler * np.sum(x == 0) / np.sum(x > 0), filler) for x in (p, q))
    p, q = p[p > 0] / p.sum(), q[p > 0] / q.sum()
    return np.sum(p * np.log(p / q)) if q.all() else np.inf


@pytest.mark.parametrize("filler", [0, 1e-4])
@pytest.mark.parametrize("seed", range(8))
def test_fast_divergence_equals_the_slow_one(seed, filler):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.choice([0.1, 2, 300]) * rng.exponential(size=400) ** 2)
    first, stop = rng.integers(0, 150, 30), rng.integers(250, 401, 30)
    bounds = even_bounds(first, stop, rng.integers(2, 60, 30))
    expected = [slow_divergence(counts, row, filler) for row in bounds]
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(divergences(counts, bounds, filler), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("kind", "grid", "levels"),
    [("relu", Grid(), 256), ("relu", Grid(8, True), 128), ("laplace", Grid(4), 16)],
)
def test_the_search_groups_the_kept_bins_evenly_into_the_levels_of_the_grid(kind, grid, levels):
    values = Distribution(summarise(tensor(kind)))
    thresholds, found = kl_curve(values, grid)
    assert thresholds[0] == values.statistics.peak
    for threshold, divergence in zip(thresholds[::20], found[::20], strict=True):
        kept = np.flatnonzero((values.edges[1:] >= -threshold) & (values.edges[:-1] <= threshold))
        bounds = kept[0] + np.arange(levels + 1) * kept.size // levels
        assert divergence == pytest.approx(slow_divergence(values.counts, bounds))


@pytest.mark.parametrize("case", CASES)
def test_kl_paddle_gives_paddles_thresholds(case):
    for width, bits, expected in REFERENCE[f"{case}/paddle"]:
        thresholds, found = paddle_search(REFERENCE[f"{case}/magnitudes"], width, int(bits))
        assert thresholds[found.argmin()] == pytest.approx(expected)


@pytest.mark.parametrize("case", CASES)
def test_kl_mxnet_gives_mxnets_thresholds(case):
    for width, groups, expected in REFERENCE[f"{case}/mxnet"]:
        thresholds, found = mxnet_search(REFERENCE[f"{case}/signed"], width, int(groups))
        if case == "bimodal_empty_centre":
            # MXNet lets a NaN win here, with a range that holds none of the values.
            assert found[np.isclose(thresholds, expected)] == np.inf
            assert thresholds[found.argmin()] > 4
        else:
            float32_near_tie = (case, groups) == ("relu_90pct_zeros", 255)
            tolerance = 0.01 if float32_near_tie else 1e-6
            assert thresholds[found.argmin()] == pytest.approx(expected, rel=tolerance)


def test_the_ports_see_our_histogram_as_they_would_see_the_values():
    values = tensor("sparse relu")
    statistics, peak = summarise(values), float(values.max())
    paddle = paddle_search(np.histogram(values, 2048, (0, peak))[0], peak / 2048, 8)
    mxnet = mxnet_search(np.histogram(values, 8001, (-peak, peak))[0], 2 * peak / 8001, 511)
    for method, (thresholds, found) in ("kl-paddle", paddle), ("kl-mxnet", mxnet):
        high = choose_range(statistics, method, Grid()).high
        assert high == pytest.approx(thresholds[found.argmin()], rel=0.1)


def test_zeros_do_not_move_the_threshold():
    values = np.abs(tensor("laplace"))
    with_zeros = summarise([*values, *np.zeros((70, 16000))])
    found, expected = (choose_range(s, "kl", Grid()) for s in (with_zeros, summarise(values)))
    assert (found.high, found.kl_curve) == (expected.high, expected.kl_curve)


@pytest.mark.parametrize(
    ("kind", "port"),
    [
        ("sparse relu", "kl-paddle"),
        ("binary", "kl-paddle"),
        ("softmax", "kl-paddle"),
        ("softmax", "kl-mxnet"),
        ("peaks", "kl-mxnet"),
    ],
)
def test_kl_is_free_of_the_flaws_of_the_ports(kind, port):
    values = tensor(kind)
    ranges = (choose_range(summarise(values), m, Grid()) for m in ("kl", "minmax", port))
    kl, minmax, ported = (true_sqnr(values, r.low, r.high, Grid()) for r in ranges)
    assert kl >= minmax - 0.5
    assert kl > ported + 5


def test_kl_clips_a_long_tail_below_half_the_maximum_where_that_pays():
    values = tensor("laplace")
    values[0, 0] = 40
    found = choose_range(summarise(values), "kl", Grid(6))
    assert (found.method, found.high < 15) == ("kl", True)
    assert min(found.kl_curve, key=lambda point: point[1])[0] == found.high


def test_kl_keeps_the_full_range_and_says_so_where_clipping_is_clearly_worse():
    found = choose_range(summarise(tensor("peaks").clip(None, 30)), "kl", Grid())
    assert (found.method, found.high) == ("absmax", 30)
    assert min(found.kl_curve, key=lambda point: point[1])[0] < 5
