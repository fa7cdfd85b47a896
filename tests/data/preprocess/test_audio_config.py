"""Sound against transformers' own feature extractors."""

import json

import numpy as np
import pytest
import soundfile

from quantize_cli.errors import InputError
from tests.data.preprocess.reference import processor
from tests.data.support import load, spec, write

SOUND = np.random.default_rng(0).uniform(-0.3, 0.5, 8050).astype(np.float32)
WAV2VEC2 = {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor"}
WAVE = (spec("input_values", 1, "n"),)


def samples(folder, inputs, config=None, name="preprocessor_config.json"):
    soundfile.write(folder / "a.wav", SOUND, 16000, "FLOAT")
    if config is not None:
        write(folder / name, json.dumps(config))
    return load(folder / "a.wav", inputs, model=folder / "model.onnx")


def assert_alike(folder, inputs, named, settings, tolerance, **call):
    theirs = processor(named["feature_extractor_type"], **settings)
    expected = theirs(SOUND, sampling_rate=16000, **call)
    written = samples(folder, inputs, named | settings).calibration[0]
    theirs.save_pretrained(folder)
    for feed in written, samples(folder, inputs).calibration[0]:
        for name, values in feed.items():
            np.testing.assert_allclose(values[0], expected[name][0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"do_normalize": False}])
def test_wav2vec2_normalizes_unless_told_not_to(tmp_path, settings):
    assert_alike(tmp_path, WAVE, WAV2VEC2, settings, 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"padding_value": 0.5, "padding_side": "left"},
        {"return_attention_mask": True, "padding_value": -1.0},
        {"return_attention_mask": True, "padding_side": "left", "do_normalize": False},
    ],
)
def test_wav2vec2_pads_as_transformers_does(tmp_path, settings):
    inputs = [spec("input_values", 1, 9000)]
    if settings.get("return_attention_mask"):
        inputs.append(spec("attention_mask", 1, 9000, dtype="int32"))
    assert_alike(tmp_path, inputs, WAV2VEC2, settings, 1e-6, padding="max_length", max_length=9000)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"feature_size": 128, "chunk_length": 2},
        {"n_fft": 512, "hop_length": 200, "chunk_length": 1},
        {"padding_side": "left", "padding_value": 0.1, "chunk_length": 1},
    ],
)
def test_whisper_features_are_those_of_transformers(tmp_path, settings):
    inputs = [spec("input_features", 1, "m", "t"), spec("attention_mask", 1, "t", dtype="int32")]
    assert_alike(tmp_path, inputs, WHISPER, settings, 1e-5, return_attention_mask=True)


@pytest.mark.parametrize("section", ["feature_extractor", "audio_processor"])
def test_nested_settings_are_found(tmp_path, section):
    found = samples(tmp_path, WAVE, {section: WAV2VEC2}, "processor_config.json")
    assert found.calibration[0]["input_values"].std() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"feature_extractor_type": "ASTFeatureExtractor"}, "feature_extractor_type"),
        ({"preemphasis": 0.97}, "preemphasis"),
        (WAV2VEC2 | {"padding_side": "both"}, "padding_side"),
        (WAV2VEC2 | {"feature_size": 80}, "feature_size"),
        (WHISPER | {"dither": 1e-4}, "dither"),
        (WHISPER | {"do_normalize": True}, "do_normalize"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, config, key):
    with pytest.raises(InputError, match=rf"{key}=.*--data FILE\.py:function"):
        samples(tmp_path, WAVE, config)


@pytest.mark.parametrize(("length", "padded"), [("n", False), (8000, False), (9000, True)])
def test_padding_changes_the_ids_of_only_the_clips_that_it_fills(tmp_path, length, padded):
    plain, other = (
        samples(
            tmp_path, [spec("x", 1, length)], {"padding_value": value, "sampling_rate": 16000}
        ).calibration_ids
        for value in (0, 1)
    )
    assert (plain != other) == padded
