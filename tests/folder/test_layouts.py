from pathlib import Path

import pytest

from quantize_cli import InputError
from quantize_cli.folder.layouts import float_files, known_files


def paths(names):
    return [Path(f"{name}.onnx") for name in names.split()]


@pytest.mark.parametrize(
    ("found", "chosen"),
    [
        ("model model_quantized onnx/model", "model"),
        ("onnx/model onnx/model_O2 onnx/model_qint8_avx512", "onnx/model"),
        (
            "decoder_model decoder_model_merged decoder_with_past_model encoder_model",
            "encoder_model decoder_model_merged",
        ),
        (
            "decoder_model decoder_with_past_model decoder_model_merged_q4",
            "decoder_model decoder_with_past_model",
        ),
    ],
)
def test_the_files_that_a_loader_uses(found, chosen, tmp_path):
    assert list(known_files(tmp_path, paths(found)).values()) == paths(chosen)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ("", "no .onnx file"),
        ("onnx/model_q4 onnx/model_fp16", "only quantized"),
        ("det rec", "--driver"),
    ],
)
def test_folders_that_are_refused(found, message, tmp_path):
    with pytest.raises(InputError, match=message):
        known_files(tmp_path, paths(found))


def test_a_driver_gets_every_float_file_and_equal_stems_by_their_paths(tmp_path):
    found = paths("det det.int8 quantizer text/model unet/model unet/model_fp16")
    assert list(float_files(tmp_path, found)) == ["det", "quantizer", "text/model", "unet/model"]
