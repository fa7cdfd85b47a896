import math
from functools import partial

import numpy as np
import pytest

from quantize_cli.tasks.signal import Signal
from quantize_cli.tasks.task import TaskSetup


def noise(*shape):
    return RNG.normal(size=shape).astype(np.float32)


RNG = np.random.default_rng(0)


def judged(exact, found, feeds=None, name="y", **setup):
    task = Signal([{name: y} for y in exact], feeds or [{}] * len(exact), TaskSetup(**setup))
    (quality,) = task.qualities({name: y} for y in found)
    return quality


@pytest.mark.parametrize("shape", [(32, 1, 64), (4, 8, 64), (32, 1, 4, 8, 8)])
def test_quiet_samples_are_judged_by_their_own_signal_alone_or_in_a_batch(shape):
    exact = noise(*shape)
    exact.reshape(32, -1)[::8] /= 100
    feeds = [{"x": np.ones((shape[1], 2), np.float32)}] * len(exact)
    quality = judged(exact, exact + 0.01 * noise(*shape), feeds)
    assert quality.judged_on == "the quietest samples"
    assert abs(quality.sqnr_db) < 3 and quality.pooled_sqnr_db > 38


@pytest.mark.parametrize(("under_db", "lower_db"), [(1, 0), (4, 4)])
def test_the_low_end_counts_a_tail_that_may_be_a_finding_on_other_samples(under_db, lower_db):
    exact = noise(32, 1, 64)
    exact[::8] /= 100
    found = 1.01 * exact
    found[0] = exact[0] * (1 + 0.01 * 10 ** (under_db / 20))
    reference, answers = ([{"y": y} for y in side] for side in (exact, found))
    (quality,) = Signal(reference, [{}] * 32).qualities(answers)
    assert quality.sqnr_db == pytest.approx(40, abs=0.01)
    (even,) = Signal(reference, [{}] * 32).qualities({"y": 1.01 * y} for y in exact)
    assert quality.low_db == pytest.approx(even.low_db - lower_db, abs=0.01)


def test_a_short_answer_is_quiet_only_if_its_input_is():
    exact, loud = noise(32, 1, 2), np.ones((32, 1, 8), np.float32)
    exact[::4] /= 300
    found, soft = exact + 0.01 * noise(32, 1, 2), loud.copy()
    soft[::4] /= 300
    by_chance, quiet = (judged(exact, found, [{"x": x} for x in xs]) for xs in (loud, soft))
    assert quiet.sqnr_db < 0 < 35 < by_chance.sqnr_db


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x,
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: x.reshape(1, -1),
        lambda x: x.transpose(0, 2, 3, 1).reshape(-1, 17),
        lambda x: x.transpose(0, 2, 1, 3),
        lambda x: x[0],
        lambda x: x.ravel(),
        lambda x: x[:, :, 0, 0],
        np.abs,
    ],
)
def test_one_small_channel_is_found_in_any_layout(layout):
    exact = noise(8, 1, 17, 8, 8)
    exact[:, :, 11] /= 1000
    exact = [layout(y) for y in exact]
    quality = judged(exact, [y + 0.01 * noise(*y.shape) for y in exact])
    assert quality.sqnr_db < -10 and quality.pooled_sqnr_db > 38


@pytest.mark.parametrize("samples", [1, 2, 6, 32])
def test_ordinary_noise_has_no_tail(samples):
    exact = noise(samples, 1, 1000)
    assert judged(exact, exact + 0.01 * noise(samples, 1, 1000)).sqnr_db > 39


def test_a_logit_that_only_happens_to_lie_near_zero_is_not_a_small_channel():
    pattern = np.linspace(-1, 1, 33, dtype=np.float32)
    exact = (5 + noise(16, 1, 1)) * pattern + 0.02 * noise(16, 1, 33)
    assert judged(exact, exact + 0.01 * noise(16, 1, 33)).sqnr_db > 45


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.zeros((0, 4), np.float32), "empty"),
        (np.full((1, 4), np.nan, np.float32), "NaN or infinite"),
        (np.zeros((1, 4), np.float32), "the same"),
        (np.arange(4, dtype=np.float32), "the same"),
        (np.array([3]), "the same"),
    ],
)
def test_an_output_that_never_responds_is_no_evidence(values, kind):
    quality = judged([values] * 3, [values] * 3)
    assert quality.no_evidence == kind and math.isnan(quality.sqnr_db)
    assert judged([values] * 3, [values] * 3, independent=frozenset("y")).sqnr_db == 200


def test_a_steady_label_beside_scores_that_vary_is_evidence():
    answers = [{"label": np.array([0]), "score": noise(1, 3)} for _ in range(3)]
    assert [x.sqnr_db for x in Signal(answers, [{}] * 3).qualities(answers)] == [200, 200]


def test_rows_that_appear_where_the_float_model_has_none_are_still_an_error():
    assert judged([np.zeros((0, 4))] * 2, [np.ones((1, 4))] * 2).sqnr_db == -200


@pytest.mark.parametrize("batched", [False, True])
def test_selected_rows_are_matched_together_before_they_are_judged(batched):
    def answer(boxes, classes):
        return (
            {"boxes": boxes[None], "classes": classes[None]}
            if batched
            else {"boxes": boxes, "classes": classes}
        )

    exact = [(100 * noise(n, 4), RNG.integers(0, 3, n)) for n in (5, 9, 0, 3)]
    task = partial(Signal, [answer(*rows) for rows in exact], [{}] * 4)
    matching = task(TaskSetup(selected=frozenset(("boxes", "classes"))))
    swapped = [answer(1.01 * boxes[::-1], classes[::-1]) for boxes, classes in exact]
    relabelled = [answer(boxes, classes[::-1]) for boxes, classes in exact]
    assert [x.sqnr_db for x in matching.qualities(swapped)] == [pytest.approx(40, abs=0.1), 200]
    assert min(x.sqnr_db for x in matching.qualities(relabelled)) < 10
    assert min(x.sqnr_db for x in task().qualities(swapped)) < 3
