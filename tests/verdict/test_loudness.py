import numpy as np
import pytest

from quantize_cli.verdict.loudness import louder_samples, loudness_of


def louder(arrays):
    feeds = [{"x": np.asarray(x, np.float32)} for x in arrays]
    every = list(map(loudness_of, feeds))
    return [feed["x"] for _, feed in louder_samples(feeds[:8], every[:8], every)]


@pytest.mark.parametrize("shape", [(), (64,)])
def test_samples_of_uneven_size_stand_for_louder_ones(shape):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape) * random.lognormal(0, 0.7) for _ in range(32)]
    found = louder(arrays)
    assert np.abs(found[-1]).max() > 2 * np.abs(arrays).max()
    assert all(isinstance(x, np.ndarray) and x.dtype == np.float32 for x in found)


def test_chance_peaks_in_plain_noise_are_no_tail():
    assert not any(louder(np.random.default_rng(x).normal(size=(24, 2048))) for x in range(100))


def test_pictures_are_not_scaled_past_their_range():
    random = np.random.default_rng(0)
    assert not louder(random.random((32, 4096)) ** random.lognormal(2, 1.5, (32, 1)))
