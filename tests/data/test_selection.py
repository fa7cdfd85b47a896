import numpy as np
import pytest

from quantize_cli.errors import InputError
from tests.data.support import load, numbered, numbers, said, spec, write


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("available", "wanted", "calibration", "check"),
    [(16, 256, 14, 2), (1000, 256, 224, 32), (1000, 512, 480, 32), (1000, 40, 35, 5)],
)
def test_one_in_eight_is_held_out_up_to_32(available, wanted, calibration, check):
    samples = load(numbered(available), samples=wanted)
    assert (len(samples.calibration), len(samples.check)) == (calibration, check)
    assert samples.held_out
    assert not set(numbers(samples.calibration)) & set(numbers(samples.check))


def test_under_16_samples_none_is_held_out():
    samples = load(numbered(15))
    assert not samples.held_out
    assert numbers(samples.check) == numbers(samples.calibration) == list(range(15))


def test_the_spread_follows_the_seed():
    first, again, other = (load(numbered(1000), samples=20, seed=seed) for seed in (0, 0, 1))
    assert first.calibration_ids == again.calibration_ids != other.calibration_ids
    assert max(numbers(first.calibration)) > 500


def test_copies_of_held_out_samples_do_not_calibrate():
    samples = load(np.tile(numbered(20), (2, 1)))
    assert samples.held_out
    assert not set(samples.calibration_ids) & set(samples.check_ids)


def test_the_description_gives_count_shape_and_range():
    assert load(numbered(4)).description == "4 samples from memory: x 1x3 in [0, 3]"


def test_with_evaluation_data_nothing_is_held_out_but_what_both_have():
    samples = load(numbered(40), eval_data=numbered(10, 35))
    assert numbers(samples.calibration) == list(range(35))
    assert numbers(samples.check) == list(range(35, 45))
    assert "5 occur in both" in said(samples)


def test_the_same_data_given_twice_is_divided():
    feeds = iter(numbered(40))
    samples = load(feeds, eval_data=feeds)
    assert sorted(numbers(samples.calibration) + numbers(samples.check)) == list(range(40))
    assert len(samples.check) == 20
    assert "were divided" in said(samples)


def test_default_folders_are_tried_in_order(tmp_path):
    places = ["m/calibration_data/net", "calibration_data/net", "m/calibration_data"]
    for number, place in enumerate([*places, "calibration_data", "calibration_data/other"]):
        np.save(write(tmp_path / place / "a.npy", ""), numbered(1, number))
    for number, place in enumerate([*places, "calibration_data"]):
        samples = load(None, model=tmp_path / "m/net.onnx")
        assert numbers(samples.calibration) == [number]
        assert place in samples.description
        (tmp_path / place / "a.npy").unlink()
    with pytest.raises(InputError, match=r"(?s)x \(float32, batch x 3\).*--data PATH"):
        load(None, model=tmp_path / "m/net.onnx")


def test_a_mode_that_needs_no_data_gets_plausible_feeds():
    inputs = [
        spec("input_ids", "batch", "length", dtype="int64"),
        spec("attention_mask", "batch", "total", dtype="int64"),
        spec("past_key_values.0.key", "batch", 2, "past", 8),
    ]
    samples = load(None, inputs, mode="dynamic")
    feed = samples.check[0]
    assert samples.synthetic and not samples.calibration
    assert [a.shape for a in feed.values()] == [(1, 128), (1, 128), (1, 2, 0, 8)]
    assert feed["attention_mask"].all() and set(feed["input_ids"].flat) == {0, 1}


def test_random_data_warns_and_honours_the_input_shape():
    inputs = [spec("x", "batch", 3, "h", "w"), spec("y", "batch", "h")]
    samples = load("random", inputs, input_shape={"x": (2, 3, 5, 7)})
    assert [a.shape for a in samples.calibration[0].values()] == [(2, 3, 5, 7), (2, 5)]
    assert samples.synthetic and "random" in samples.warnings[0]


@pytest.mark.parametrize("shapes", [{"y": (1, 3)}, {"x": (1, 4)}, {"x": (3,)}])
def test_an_input_shape_that_fits_no_input_is_refused(shapes):
    with pytest.raises(InputError, match="fits no input"):
        load("random", input_shape=shapes)
