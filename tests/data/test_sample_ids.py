"""Statistics files and the record in each output store these ids, so they must never change."""

import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from quantize_cli.data.load import context_for, open_pools
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import resolve
from tests.data.support import load, spec, write

_TRANSPARENT = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010804000000b51c0c02000000"
    "0b49444154789c636060000000030001b8ad3a630000000049454e44ae426082"
)
"""A PNG of one pixel, since an encoder's bytes may change between versions."""


def configured(folder, **config):
    return write(folder / "preprocessor_config.json", json.dumps(config)).with_name("model.onnx")


def test_a_picture_keeps_its_released_id(tmp_path):
    path = write(tmp_path / "a.ppm", b"P6 1 1 255 abc")
    (found,) = load(path, [spec("x", 1, 3, 4, 4)], preprocess="imagenet").calibration_ids
    assert found == "0f7eccb901eae6f7a88f601882116e5cafae14a805aebaa777d99e91dee75f61"


def test_a_sound_keeps_its_released_id(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(800), 16000)
    (found,) = load(tmp_path / "a.wav", [spec("x", 1, "n")], sample_rate=16000).calibration_ids
    assert found == "bfaae806136f8347d017ecb4b7b11c6e6674d056642da25cb55c3966c2acaeb4"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"image_processor_type": "DetrImageProcessor"},
            "c7383f1331b0ded8b9a43df9a02a3a4dd142501d4b837d33cb849d68b6fca709",
        ),
        (
            {"image_processor_type": "CLIPImageProcessor"},
            "5c43220bac68025edc5819d7f98402ee23615fd095ccdacf3f94fe7e2cea4203",
        ),
    ],
)
def test_a_transparent_picture_of_any_size_keeps_its_released_id(tmp_path, config, expected):
    path = write(tmp_path / "a.png", _TRANSPARENT)
    samples = load(path, [spec("x", 1, 3, "h", "w")], model=configured(tmp_path, **config))
    assert samples.calibration_ids == (expected,)


@pytest.mark.parametrize(
    ("sequences", "expected"),
    [
        (False, "bbd0e7f8b7ac3c4bfbd125f2c2907b3cfba3cf503512781ac47fd5661310461f"),
        (True, "e664ff2420265d7134d80a31890c0c310d52624e2a534324e726c04dff448a58"),
    ],
)
def test_a_padded_clip_with_a_mask_keeps_its_released_id(tmp_path, sequences, expected):
    soundfile.write(tmp_path / "a.wav", np.zeros(800), 16000)
    inputs = spec("x", 1, 1000), spec("attention_mask", 1, 1000, dtype="int32")
    model = configured(tmp_path, sampling_rate=16000, padding_value=1.0, padding_side="left")
    context = replace(context_for(inputs, (), resolve(Options()).data, model), sequences=sequences)
    (sample,) = open_pools(tmp_path / "a.wav", None, context).data.samples
    assert sample.identity() == expected
