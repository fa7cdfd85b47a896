import json

import numpy as np
import pytest
from PIL import Image

from quantize_cli.errors import InputError
from tests.data.support import load, said, spec, write

PICTURE = (spec("x", 1, 3, 4, 4),)
NOISE = np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8)


def pixels(tmp_path, image, inputs=PICTURE, name="a.png", save=None, **options):
    image.save(tmp_path / name, **(save or {}))
    return load(tmp_path, inputs, **options).calibration[0]["x"]


def solid(width=4, height=4):
    return Image.new("RGB", (width, height), (200, 100, 50))


def test_imagenet_resizes_to_256_and_crops_224_when_the_model_fixes_no_size(tmp_path):
    image = Image.fromarray(NOISE)
    got = pixels(tmp_path, image, [spec("x", "n", 3, "h", "w")], preprocess="imagenet")
    crop = np.asarray(image.resize((426, 256), Image.Resampling.BILINEAR))[16:240, 101:325]
    expected = (crop / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(got[0].transpose(1, 2, 0), expected, atol=1e-5)


def test_a_preprocessor_config_beside_the_model_is_used(tmp_path):
    config = {"size": {"height": 6, "width": 6}, "crop_size": 4, "resample": 3}
    config |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    write(tmp_path / "preprocessor_config.json", json.dumps(config))
    image = Image.fromarray(NOISE)
    got = pixels(tmp_path, image, model=tmp_path / "onnx/model.onnx")
    crop = np.asarray(image.resize((6, 6), Image.Resampling.BICUBIC))[1:5, 1:5]
    np.testing.assert_allclose(got[0].transpose(1, 2, 0), (crop / 255 - 0.5) * 4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected", "remark"),
    [
        ({"mean": (100,), "std": (50,)}, [2, 0, -1], "assumed to be in 0-255"),
        ({"mean": (0.0,), "std": (0.5,)}, np.array([400, 200, 100]) / 255, "assumed to be in 0-1"),
        ({"mean": (1.0,), "pixel_range": 255}, [199, 99, 49], "pixels in 0-255"),
        ({"bgr": True, "mean": (50, 0, 0)}, [0, 100, 200], "BGR"),
        ({"gray": True, "pixel_range": 255}, [124] * 3, "grey"),
    ],
)
def test_flags_set_the_values_and_say_what_was_assumed(tmp_path, options, expected, remark):
    np.testing.assert_allclose(pixels(tmp_path, solid(), **options)[0, :, 0, 0], expected, 1e-6)
    assert remark in said(load(tmp_path, PICTURE, **options))


def test_letterbox_centres_the_picture_on_grey(tmp_path):
    got = pixels(tmp_path, solid(8, 4), resize="letterbox", pixel_range=255)
    assert got[0, 0, :, 0].tolist() == [114, 200, 200, 114]


def test_pad_adds_zeros_on_the_right_after_normalization(tmp_path):
    got = pixels(tmp_path, solid(4, 8), resize="pad", mean=(100,))
    assert got[0, 0, 0].tolist() == [100, 100, 0, 0]


def test_a_uint8_channels_last_input_needs_no_flags(tmp_path):
    got = pixels(tmp_path, Image.fromarray(NOISE), [spec("x", 1, "h", "w", 3, dtype="uint8")])
    assert got.dtype == np.uint8
    np.testing.assert_array_equal(got[0], NOISE)


@pytest.mark.parametrize("shape", [(1, 1, 16, 16), (1, 16, 16, 1), ("n", 16, 16)])
def test_grey_pictures_reach_one_channel_inputs_unchanged(tmp_path, shape):
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    got = pixels(tmp_path, Image.fromarray(levels), [spec("x", *shape)], pixel_range=255)
    np.testing.assert_array_equal(got.reshape(16, 16), levels)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("A.PNG", solid().quantize(), (200, 100, 50)),
        ("a.png", solid().convert("RGBA"), (200, 100, 50)),
        ("a.JPG", solid().convert("CMYK"), (200, 100, 50)),
        ("a.png", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
    ],
)
def test_palette_alpha_cmyk_and_16_bit_files_keep_their_colour(tmp_path, name, image, expected):
    got = pixels(tmp_path, image, name=name, pixel_range=255)
    np.testing.assert_allclose(got[0, :, 0, 0], expected, atol=2)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    inputs = [spec("x", 1, "h", "w", 3, dtype="uint8")]
    got = pixels(tmp_path, Image.fromarray(NOISE), inputs, save={"exif": exif})
    np.testing.assert_array_equal(got[0], np.rot90(NOISE, -1))


def test_ids_follow_content_and_preprocessing_but_not_the_path(tmp_path):
    for name in "a.png", "b.png":
        solid().save(tmp_path / name)
    first, second = load(tmp_path, PICTURE, pixel_range=1).calibration_ids
    assert first == second != load(tmp_path, PICTURE, pixel_range=255).calibration_ids[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--preprocess imagenet"),
        ({"bgr": True}, "--preprocess imagenet"),
        ({"std": (0.0,)}, "divide by zero"),
        ({"mean": (1.0, 2.0)}, "one for each channel"),
        ({"size": (8, 8), "pixel_range": 1}, "agrees with its fixed sizes"),
        ({"preprocess": "imagenot"}, "no such file"),
    ],
)
def test_missing_or_impossible_preprocessing_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        pixels(tmp_path, solid(), **options)


@pytest.mark.parametrize("kept", [0, 400])
def test_a_damaged_picture_is_named(tmp_path, kept):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    write(tmp_path / "a.png", (tmp_path / "a.png").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"a\.png: cannot be read as an image"):
        load(tmp_path, PICTURE, pixel_range=1)
