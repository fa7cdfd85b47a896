"""Statistics files and the record in each output store these ids, so they must never change."""

import numpy as np
import soundfile

from tests.data.support import load, spec, write


def test_a_picture_keeps_its_released_id(tmp_path):
    path = write(tmp_path / "a.ppm", b"P6 1 1 255 abc")
    (found,) = load(path, [spec("x", 1, 3, 4, 4)], preprocess="imagenet").calibration_ids
    assert found == "0f7eccb901eae6f7a88f601882116e5cafae14a805aebaa777d99e91dee75f61"


def test_a_sound_keeps_its_released_id(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(800), 16000)
    (found,) = load(tmp_path / "a.wav", [spec("x", 1, "n")], sample_rate=16000).calibration_ids
    assert found == "bfaae806136f8347d017ecb4b7b11c6e6674d056642da25cb55c3966c2acaeb4"
