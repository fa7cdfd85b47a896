import math

import numpy as np
import pytest
import scipy.stats

from quantize_cli.tasks.signal import sqnr_of
from quantize_cli.verdict.intervals import Estimate, by_group, estimate
from quantize_cli.verdict.requirement import Requirement

MISS = np.array([1, 0])


def percent(sums):
    return 100 * sums[:, 1] / sums[:, 0]


def counted(right, count):
    rows = np.stack([np.ones(count), np.arange(count) < right], axis=1)
    return estimate(rows, percent, miss=MISS)


@pytest.mark.parametrize(("right", "count"), [(32, 32), (70, 90), (990, 1000), (5000, 5000)])
def test_a_count_gets_clopper_and_pearsons_bound(right, count):
    exact = 100 * scipy.stats.binomtest(right, count).proportion_ci().low
    assert 100 - counted(right, count).low == pytest.approx(100 - exact, rel=0.12)


@pytest.mark.parametrize("count", [2, 4, 16, 128])
@pytest.mark.parametrize("skew", [0.1, 1.0])
def test_a_mean_is_under_its_low_end_in_at_most_one_draw_of_twenty(count, skew):
    rng, truth = np.random.default_rng(0), -10 * np.log10(np.exp(skew**2 / 2))
    draws = (np.stack([np.ones(count), rng.lognormal(0, skew, count)], 1) for _ in range(400))
    lows = [sqnr_of(rows).low for rows in draws]
    assert np.mean(np.array(lows) > truth) <= 0.05


def test_one_group_shows_nothing():
    rows = by_group(np.ones((50, 2)), ["scene"] * 50)
    assert estimate(rows, percent)[:3] == (100, -math.inf, math.inf)


def test_each_further_look_widens_the_interval():
    lows = [Estimate(30, 28.04, 31.96).after(looks).low for looks in (2, 3, 4)]
    assert lows == pytest.approx(30 + scipy.stats.norm.ppf([0.025, 0.0125, 0.00625]), abs=0.01)


@pytest.mark.parametrize(
    ("name", "limit", "outcome"),
    [
        ("min-sqnr", 28, "met"),
        ("min-sqnr", 29, "undecided"),
        ("min-sqnr", 31, "undecided"),
        ("min-sqnr", 33, "missed"),
        ("max-drop", 32, "met"),
        ("max-drop", 31, "undecided"),
        ("max-drop", 27, "missed"),
    ],
)
def test_only_the_whole_interval_decides(name, limit, outcome):
    assert Requirement(name, limit).outcome(Estimate(30, 28, 32)) == outcome


@pytest.mark.parametrize(("right", "count", "limit"), [(32, 32, 99), (197, 200, 97.5)])
def test_the_samples_that_are_asked_for_decide(right, count, limit):
    wanted = Requirement("min-agreement", limit)
    needed = wanted.needed(counted(right, count))
    fewer, more = (counted(round(n * right / count), n) for n in (needed // 2, needed * 3 // 2))
    assert (wanted.outcome(fewer), wanted.outcome(more)) == ("undecided", "met")
