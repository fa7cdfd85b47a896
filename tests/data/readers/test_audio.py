import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import soundfile

from quantize_cli.errors import InputError
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import resolve
from quantize_cli.runtime.session import Machine
from quantize_cli.stages.load import load_model, workload_for
from quantize_cli.verify.idle_inputs import idle_input_doubts
from tests.data.support import load, spec, write

WAVE = (spec("input_values", "batch", "steps"),)
STREAM = (spec("input", 1, 100), spec("state", 1, 1), spec("sr", dtype="int64"))


def tone(hertz, rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


def configured(folder, **config):
    write(folder / "preprocessor_config.json", json.dumps(config))
    return folder / "model.onnx"


def test_stereo_is_mixed_and_resampled_without_aliasing(tmp_path):
    stereo = np.stack([tone(440, 44100), tone(12000, 44100)], axis=1)
    soundfile.write(tmp_path / "a.FLAC", stereo, 44100)
    feed = load(tmp_path, WAVE, model=configured(tmp_path, sampling_rate=16000)).calibration[0]
    expected = tone(440, 16000) / 2
    np.testing.assert_allclose(feed["input_values"][0, 200:-200], expected[200:-200], atol=2e-3)


def test_normalization_leaves_padding_out_and_the_mask_marks_it(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440, 16000) + 0.2, 16000)
    inputs = [spec("input_values", 1, 10000), spec("attention_mask", 1, 10000, dtype="int32")]
    feed = load(
        tmp_path, inputs, model=configured(tmp_path, do_normalize=True, sampling_rate=16000)
    ).calibration[0]
    heard = feed["input_values"][feed["attention_mask"] == 1]
    assert (len(heard), heard.mean(), heard.std()) == pytest.approx((8000, 0, 1), abs=1e-4)
    assert not feed["input_values"][0, 8000:].any()


def test_whisper_features_put_a_tone_in_its_mel_band(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(1000, 16000), 16000)
    model = configured(tmp_path, feature_extractor_type="WhisperFeatureExtractor", feature_size=80)
    features = load(tmp_path, [spec("x", "batch", 80, 3000)], model=model).calibration[0]["x"]
    assert features.shape == (1, 80, 3000)
    assert features[0, :, 20].argmax() == 26
    assert features[0, :, 60:] == pytest.approx(features.max() - 2)


def test_a_streaming_model_gets_the_state_that_it_would_reach(tmp_path):
    summing = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1,100] input, float[1,1] state, int64 sr) => (float[1,1] y, float[1,1] next) {
            y = ReduceMax(input)
            next = Add(state, y)
        }""")
    onnx.save(summing, tmp_path / "model.onnx")
    soundfile.write(tmp_path / "a.wav", np.full(400, 0.5), 16000)
    source = load_model(tmp_path / "model.onnx")
    work = workload_for(source, tmp_path, None, resolve(Options()), Machine())
    feeds = work.driver.calls(source.model, work.samples.calibration)
    assert [feed["state"].item() for feed in feeds] == [0, 0.5, 1, 1.5]
    assert feeds[0]["sr"] == 16000


def test_state_that_cannot_be_carried_is_zero_and_passes_no_gate(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(400, 0.5), 16000)
    samples = load(tmp_path, STREAM)
    assert not samples.calibration[3]["state"].any()
    (doubt,) = idle_input_doubts(samples, ir.Model(ir.Graph([], [], nodes=[]), ir_version=8))
    assert doubt.against_gates == "the state 'state' is zero in every sample"


def test_the_rate_of_the_files_is_not_taken_for_the_models(tmp_path):
    path, model = tmp_path / "a.wav", tmp_path / "model.onnx"
    soundfile.write(path, tone(440, 48000), 48000)
    with pytest.raises(InputError, match="--sample-rate HZ"):
        load(path, WAVE, model=model)
    assert load(path, WAVE, sample_rate=8000).calibration[0]["input_values"].shape == (1, 4000)
    write(tmp_path / "config.json", '{"sampling_rate": 24000}')
    assert load(path, WAVE, model=model).calibration[0]["input_values"].shape == (1, 12000)


def test_a_stream_that_does_not_fix_its_frame_is_not_given_a_guess(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440, 16000), 16000)
    free = (spec("input", "batch", "steps"), *STREAM[1:])
    with pytest.raises(InputError, match="--input-shape input:1xN"):
        load(tmp_path, free)
    assert load(tmp_path, free, input_shape={"input": (1, 576)}).check[0]["input"].shape == (1, 576)


def test_unknown_features_and_damaged_files_are_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440, 16000), 16000)
    with pytest.raises(InputError, match="not a mono float waveform"):
        load(tmp_path, [spec("x", 1, 80, 3000)])
    write(tmp_path / "b.wav", "RIFF")
    with pytest.raises(InputError, match=r"b\.wav: cannot be read as audio"):
        load(tmp_path, WAVE)
