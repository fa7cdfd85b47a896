import numpy as np
import pytest

from quantize_cli.tasks.signal import Signal

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def judged(exact, found, name="y", feed=None):
    (quality,) = Signal([{name: exact}], [feed or {}]).qualities([{name: found}])
    return quality


def test_sqnr_is_signal_power_over_noise_power():
    exact = noise(64, 64)
    assert judged(exact, exact * 1.01).sqnr_db == pytest.approx(40, abs=0.01)
    assert judged(exact, exact).sqnr_db == 200


@pytest.mark.parametrize("shape", [(1, 32, 50), (32, 50)])
def test_a_large_offset_does_not_hide_the_noise_in_logits(shape):
    exact = noise(*shape) - 100
    quality = judged(exact, exact + noise(*shape), "logits")
    assert (quality.judged_on, quality.agreement_kind) == ("centred logits", "top-1")
    assert quality.sqnr_db < 2 < 38 < quality.pooled_sqnr_db


@pytest.mark.parametrize("channels_first", [False, True])
def test_scores_are_not_lost_behind_boxes(channels_first):
    exact = np.concatenate([640 * RNG.random((1, 200, 4)), 0.4 * RNG.random((1, 200, 6))], axis=2)
    exact = exact.transpose(0, 2, 1) if channels_first else exact
    quality = judged(exact, np.rint(exact))
    assert quality.judged_on == "channels 4-9"
    assert quality.sqnr_db < 1 < 50 < quality.pooled_sqnr_db


def test_a_few_confident_scores_are_judged_apart_from_the_many_low_ones():
    face = np.full((1, 20000), 0.05)
    face[:, :20] = 0.8
    slipped = face - np.where(np.arange(20000) < 5, 0.2, 0)
    quality = judged(*(np.stack([1 - x, x], axis=2) for x in (face, slipped)))
    assert (quality.judged_on, quality.agreement) == ("scores over 0.5", 0.75)
    assert quality.sqnr_db < 10 < 40 < quality.pooled_sqnr_db


def test_one_dead_channel_does_not_fail_a_feature_map():
    exact = np.abs(noise(1, 32, 16, 16))
    exact[:, 5] = 0
    exact[:, 5, 0, 0] = 1e-3
    assert judged(exact, exact + 0.01 * noise(1, 32, 16, 16)).sqnr_db > 35


def test_masks_in_the_float_output_are_passed_over_but_a_new_nan_is_fatal():
    exact = noise(4, 16)
    exact[:, 3] = -np.inf
    found = exact * 1.01
    assert judged(exact, found).sqnr_db == pytest.approx(40, abs=0.01)
    found[0, 0] = np.nan
    assert judged(exact, found).sqnr_db == -200


def test_an_8_bit_picture_is_judged_by_how_far_its_values_move():
    picture = RNG.integers(1, 255, (1, 3, 16, 16), np.uint8)
    assert judged(picture, picture - 1).sqnr_db > 40


@pytest.mark.parametrize(("name", "real"), [("attention_mask", 1), ("src_key_padding_mask", 0)])
def test_padded_tokens_are_not_judged(name, real):
    exact, feed = noise(1, 8, 16), {name: np.where(np.arange(8) < 5, real, 1 - real)[None]}
    found = exact.copy()
    found[:, 5:] = 0
    assert judged(exact, found, feed=feed).sqnr_db == 200


def test_integer_outputs_are_judged_by_agreement():
    quality = judged(np.arange(100), np.arange(100).clip(1))
    assert (quality.sqnr_db, quality.agreement) == (pytest.approx(20), 0.99)


def test_rows_that_go_missing_or_appear_count_as_noise():
    assert judged(np.ones((10, 4)), np.ones((11, 4))).sqnr_db == pytest.approx(10)
    assert judged(np.ones((10, 4)), np.ones((9, 4))).sqnr_db == pytest.approx(10)


def test_a_channel_of_an_embedding_that_lies_from_0_to_1_is_no_score():
    exact = noise(1, 500, 384)
    exact[..., 7] = np.linspace(0.1, 0.55, 500)
    quality = judged(exact, exact + 0.03 * noise(1, 500, 384))
    assert quality.judged_on != "scores over 0.5"
    assert quality.sqnr_db == pytest.approx(30.5, abs=0.3)
