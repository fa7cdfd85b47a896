import numpy as np
import pytest

from quantize_cli.calibrate import sampling
from quantize_cli.calibrate.statistics import SIDE, Statistics
from quantize_cli.calibrate.thresholds import choose_range, range_sqnr
from quantize_cli.numerics.affine import Grid
from tests.calibrate.summaries import summarise, tensor


def counted_between(statistics, low, high):
    left = np.arange(-SIDE, SIDE) * 2.0**statistics.exponent
    return statistics.bins[(left >= low) & (left < high)].sum()


@pytest.mark.parametrize("kind", ["laplace", "relu", "gelu", "softmax", "peaks"])
def test_sampling_leaves_thresholds_alone(kind, monkeypatch):
    samples = tensor(kind, (24, 100_000))
    sampled = summarise(samples)
    monkeypatch.setattr(sampling, "WHOLE_UP_TO", samples.size)
    whole = summarise(samples)
    assert not np.array_equal(sampled.bins, whole.bins)
    for method in "percentile", "mse", "auto", "kl":
        found, expected = (choose_range(s, method, Grid()) for s in (sampled, whole))
        really = range_sqnr(whole, found.low, found.high, Grid())
        assert really >= expected.sqnr_db - (1 if method == "kl" else 0.1)
        assert found.sqnr_db == pytest.approx(really, abs=0.2)
        if method == "percentile":
            assert (found.low, found.high) == (expected.low, expected.high)


@pytest.mark.parametrize("kind", ["normal", "relu"])
@pytest.mark.parametrize("seed", range(5))
def test_rare_peaks_are_counted_exactly_wherever_they_are(kind, seed):
    values = tensor(kind, (200_003,))
    rng = np.random.default_rng(seed)
    above = np.append(rng.choice(np.arange(1, 100_000), 10, replace=False), [0, values.size - 1])
    values[above] = rng.uniform(50, 90, above.size)
    values[150_000 + seed] = -70
    found = Statistics.of(values)
    assert (counted_between(found, 40, 100), counted_between(found, -100, -40)) == (12, 1)
    assert (found.minimum, found.maximum) == (-70, values.max())


def test_a_rare_peak_that_repeats_is_counted_exactly():
    values = tensor("normal", (400_000,))
    values[::4000] = 80
    assert counted_between(Statistics.of(values), 40, 100) == 100


@pytest.mark.parametrize("channels", [3, 49, 64, 768])
def test_every_channel_gets_its_share_of_the_sample(channels):
    values = np.tile(np.arange(1, channels + 1, dtype=np.float32), 4096 * 196 // channels)
    shares = np.bincount(sampling.sketch_of(values).bulk.astype(int), minlength=channels + 1)[1:]
    assert shares.max() - shares.min() <= 1


def test_the_weights_add_up_to_the_size_of_the_tensor():
    values = tensor("relu", (300_000,))
    found = Statistics.of(values)
    assert found.bins.sum() + found.zeros == pytest.approx(values.size, rel=0.002)
    assert found.zeros == pytest.approx(np.sum(values == 0), rel=0.05)
