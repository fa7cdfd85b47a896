import numpy as np
import pytest

from quantize_cli.data.copies import copy_groups, sketch_of
from tests.data.support import load, spec

RNG = np.random.default_rng(0)


def distinct(arrays):
    return len(set(copy_groups([sketch_of({"x": x}) for x in arrays], range(len(arrays)))))


@pytest.mark.parametrize("shape", [(64,), (3, 40, 40)])
@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_the_frames_of_a_scene_are_one(shape, noise):
    frames = 5 + RNG.normal(size=(10, *shape)).repeat(8, axis=0)
    assert distinct(frames + noise * RNG.normal(size=frames.shape)) == 10


@pytest.mark.parametrize("seed", range(5))
def test_texts_that_differ_in_a_word_are_one(seed):
    texts = np.random.default_rng(seed).integers(5000, size=(20, 128)).repeat(3, axis=0)
    texts[:, 50] = np.arange(60)
    assert distinct(texts) == 20


@pytest.mark.parametrize(
    "arrays",
    [
        1000 + RNG.normal(size=(300, 16)),
        RNG.normal(size=(300, 3)),
        RNG.normal(size=(300, 64)) * np.where(np.arange(300) % 2, 1e-4, 1)[:, None],
        RNG.normal(size=(300, 64)) * np.where(np.arange(64), 1, 1e5),
        np.hstack([np.tile(np.arange(200), (300, 1)), RNG.integers(5000, size=(300, 12))]),
    ],
    ids=["an offset", "few values", "quiet ones", "one loud column", "a shared prompt"],
)
def test_samples_with_something_in_common_stay_apart(arrays):
    assert distinct(arrays) == 300


@pytest.mark.parametrize("apart", [False, True])
def test_no_scene_is_on_two_sides(apart):
    frames = RNG.normal(size=(60, 64)).repeat(4, axis=0) + 0.01 * RNG.normal(size=(240, 64))
    frames[:, 0] = np.arange(240) // 4 / 60
    frames, inputs = frames.astype(np.float32), [spec("x", "batch", 64)]
    given = {"eval_data": frames[:80:2]} if apart else {}
    samples = load(frames[1::2] if apart else frames, inputs, **given)
    fresh = samples.choose[: len(samples.choose) - samples.choose.fitted]
    sides = samples.check, fresh, [samples.calibration[place] for place in samples.fit]
    scenes = [{float(feed["x"][0, 0]) for feed in side} for side in sides]
    assert all(scenes) and sum(map(len, scenes)) == len(set.union(*scenes)) == 60
    assert len(samples.fit) == len(scenes[2])
