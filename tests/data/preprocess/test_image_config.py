import json

import numpy as np
import pytest
from PIL import Image

from quantize_cli.errors import InputError
from tests.data.support import load, said, spec, write

FIXED = (spec("x", 1, 3, 8, 8),)
DYNAMIC = (spec("x", 1, 3, "h", "w"),)
VIT = {"image_processor_type": "ViTImageProcessor"}
DETR = {
    "image_processor_type": "DetrImageProcessor",
    "size": {"shortest_edge": 16, "longest_edge": 32},
}


def samples(folder, config, inputs=FIXED, name="preprocessor_config.json", **options):
    if not (folder / "a.png").exists():
        Image.new("RGB", (20, 10), (200, 100, 50)).save(folder / "a.png")
    write(folder / name, json.dumps(config))
    return load(folder / "a.png", inputs, model=folder / "onnx/model.onnx", **options)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (VIT | {"crop_pct": 0.9}, "crop_pct"),
        (VIT | {"size": {"min_pixels": 4, "max_pixels": 9}}, "size"),
        (VIT | {"size": 0}, "size"),
        (DETR | {"do_center_crop": True}, "do_center_crop"),
        (
            {"image_processor_type": "CLIPImageProcessor", "use_square_size": True},
            "use_square_size",
        ),
        (
            {"image_processor_type": "DeiTImageProcessor", "do_pad": True, "pad_size": 300},
            "pad_size",
        ),
        ({"image_processor_type": "PoolFormerImageProcessor", "crop_pct": 0}, "crop_pct"),
        ({"size": 8, "crop_size": 8, "crop_pct": 0.9}, "crop_pct"),
    ],
)
def test_a_geometry_key_is_refused_until_resize_is_given(tmp_path, config, key):
    with pytest.raises(InputError, match=rf" {key}=.*--resize.*--data FILE\.py:function"):
        samples(tmp_path, config, pixel_range=1)
    assert f"take the place of {key}=" in said(samples(tmp_path, config, resize="stretch"))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (VIT | {"do_sharpen": True}, "do_sharpen"),
        (VIT | {"do_sharpen": False}, "do_sharpen"),
        ({"size": 8, "gamma": 2.2}, "gamma"),
        ({"image_processor_type": "DonutImageProcessor"}, "image_processor_type"),
        ({"feature_extractor_type": "GLPNFeatureExtractor"}, "feature_extractor_type"),
        (
            {"feature_extractor_type": "MobileViTFeatureExtractor", "do_flip_channels": False},
            "do_flip_channels",
        ),
    ],
)
def test_an_unknown_key_or_class_takes_flags_for_geometry_and_scaling(tmp_path, config, key):
    for flags, missing in ({"resize": "crop"}, "--mean"), ({"pixel_range": 1}, "--resize"):
        with pytest.raises(InputError, match=rf" {key}=.*{missing}"):
            samples(tmp_path, config, **flags)
    assert key in said(samples(tmp_path, config, resize="crop", pixel_range=1))


def test_a_scaling_key_is_refused_until_scaling_is_given(tmp_path):
    with pytest.raises(InputError, match=r"include_top=true.*--mean"):
        samples(tmp_path, VIT | {"include_top": True}, resize="crop")
    samples(tmp_path, VIT | {"include_top": True}, mean=(0.5,), std=(0.25,))


def test_harmless_keys_change_nothing(tmp_path):
    extra = {"processor_class": "X", "reduce_labels": True, "new": None, "include_top": False}
    assert samples(tmp_path, VIT | extra).calibration_ids == samples(tmp_path, VIT).calibration_ids


def test_nested_settings_win_within_a_folder_and_can_be_named(tmp_path):
    nested = tmp_path / "processor_config.json"
    write(nested, json.dumps({"processor_class": "X"}))
    assert samples(tmp_path, VIT, DYNAMIC).calibration[0]["x"].shape == (1, 3, 224, 224)
    with pytest.raises(InputError, match="no image_processor"):
        samples(tmp_path, VIT, preprocess=str(nested))
    write(nested, json.dumps({"image_processor": DETR}))
    assert samples(tmp_path, VIT, DYNAMIC).calibration[0]["x"].shape == (1, 3, 16, 32)
    nearer = "onnx/preprocessor_config.json"
    assert samples(tmp_path, VIT, DYNAMIC, nearer).calibration[0]["x"].shape[-1] == 224
    named = samples(tmp_path, VIT, DYNAMIC, nearer, preprocess=str(nested))
    assert named.calibration[0]["x"].shape == (1, 3, 16, 32)


@pytest.mark.parametrize(
    ("inputs", "options", "size"),
    [
        (FIXED, {}, (8, 8)),
        (DYNAMIC, {"size": (6, 7)}, (6, 7)),
        (DYNAMIC, {"resize": "crop"}, (16, 16)),
    ],
)
def test_the_model_and_the_flags_overrule_a_processors_sizing(tmp_path, inputs, options, size):
    assert samples(tmp_path, DETR, inputs, **options).calibration[0]["x"].shape[2:] == size


@pytest.mark.parametrize(("pad", "rows"), [(None, 64), (32, 32)])
def test_a_pixel_mask_of_fixed_size_is_scaled(tmp_path, pad, rows):
    inputs = [*DYNAMIC, spec("pixel_mask", "n", 64, 64, dtype="int64")]
    mask = samples(tmp_path, DETR | {"pad_size": pad}, inputs).calibration[0]["pixel_mask"]
    assert mask.shape == (1, 64, 64)
    assert mask[0, :rows].all() and not mask[0, rows:].any()


@pytest.mark.parametrize(
    ("config", "released"),
    [
        ({"image_processor_type": "ViTImageProcessor", "size": 224}, "8236a530ef16c506"),
        (
            {"image_processor_type": "CLIPImageProcessor", "size": 40, "crop_size": [32, 51]},
            "318e59031e4fb7a4",
        ),
        (
            {"image_processor_type": "ConvNextImageProcessor", "size": 224, "crop_pct": 0.875},
            "4024d5bf868d1562",
        ),
        (
            {
                "image_processor_type": "DetrImageProcessor",
                "size": {"shortest_edge": 16, "longest_edge": 32},
            },
            "416704edf20a09f7",
        ),
        ({"size": {"shortest_edge": 235}, "crop_size": 224}, "5c57c418e9129610"),
    ],
)
def test_settings_that_need_no_sizing_keep_their_released_ids(tmp_path, config, released):
    write(tmp_path / "a.png", b"P6 1 1 255 abc")
    config = {"resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3} | config
    assert samples(tmp_path, config).calibration_ids[0][:16] == released


def test_a_picture_larger_than_pad_size_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.png.*pad_size.*--resize"):
        samples(tmp_path, DETR | {"pad_size": 20}, DYNAMIC)


def test_a_strip_that_would_grow_without_bound_is_refused(tmp_path):
    Image.new("RGB", (5000, 1)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png: would become 224x1120000"):
        samples(tmp_path, VIT | {"size": {"shortest_edge": 224}}, DYNAMIC)


@pytest.mark.parametrize("alpha", [255, 100])
def test_do_convert_rgb_changes_the_ids_of_only_transparent_pictures(tmp_path, alpha):
    Image.new("RGBA", (4, 4), (9, 9, 9, alpha)).save(tmp_path / "a.png")
    on, off = (samples(tmp_path, VIT | {"do_convert_rgb": value}) for value in (True, False))
    same = np.array_equal(on.calibration[0]["x"], off.calibration[0]["x"])
    assert (on.calibration_ids == off.calibration_ids) == same == (alpha == 255)
