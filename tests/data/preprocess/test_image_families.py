"""Every family's feeds against those of transformers' own processor."""

import json

import numpy as np
import pytest
from PIL import Image

from quantize_cli.data.preprocess.image_families import IMAGE_FAMILIES
from tests.data.preprocess.reference import processor
from tests.data.support import load, spec, write

DYNAMIC = (spec("pixel_values", "n", 3, "h", "w"),)
SHAPES = [(48, 48), (37, 91), (120, 67), (23, 160), (301, 64), (64, 65), (200, 333)]
TILED = ["Idefics3", "SmolVLM"]
CLASSES = [name for row in IMAGE_FAMILIES for name in row.classes.split() if name not in TILED]


def box(height, width):
    return {"height": height, "width": width}


EDGES = {"shortest_edge": 64, "longest_edge": 100}
WITHIN = {"max_height": 60, "max_width": 80}
VARIANTS = [
    ("ViT", {"size": 40, "resample": 0, "do_normalize": False}),
    ("ViT", {"size": [40, 56], "do_rescale": False, "image_mean": 9.0, "image_std": 3.0}),
    ("ViT", {"size": 40, "default_to_square": False}),
    ("ViT", {"size": 40, "crop_size": 32}),
    ("ViT", {"size": 40, "do_pad": True, "pad_size": box(48, 64)}),
    ("ViT", {"do_resize": False}),
    ("ViT", {"do_normalize": None, "do_rescale": None}),
    ("DeiT", {"size": 41, "crop_size": 32}),
    ("DeiT", {"size": box(40, 70), "crop_size": box(33, 32)}),
    ("DeiT", {"do_resize": False, "crop_size": 51}),
    ("DeiT", {"size": 40, "do_center_crop": None}),
    ("Beit", {"size": 40, "crop_size": 32, "do_center_crop": True, "do_reduce_labels": True}),
    ("CLIP", {"size": 40, "crop_size": 40}),
    ("CLIP", {"size": 40, "crop_size": box(32, 51)}),
    ("CLIP", {"size": 40, "do_center_crop": False}),
    ("CLIP", {"size": EDGES, "crop_size": 48}),
    ("Siglip", {"size": 40}),
    ("Bit", {"size": {"shortest_edge": 256}}),
    ("ConvNext", {"size": 224}),
    ("ConvNext", {"size": 50, "crop_pct": 0.95}),
    ("ConvNext", {"size": 384, "crop_pct": None}),
    ("MobileNetV2", {"size": 45, "crop_size": 32}),
    ("MobileViT", {"size": 45, "crop_size": 32, "do_flip_channels": True}),
    ("MobileViT", {"size": 45, "crop_size": 32, "do_flip_channel_order": False}),
    ("EfficientNet", {"size": 40, "include_top": False}),
    ("EfficientNet", {"size": 40, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("EfficientNet", {"size": 40, "rescale_offset": True, "do_normalize": False}),
    ("EfficientNet", {"size": 40, "rescale_offset": True, "do_rescale": False}),
    ("EfficientNet", {"size": 40, "do_center_crop": True, "crop_size": 33}),
    ("PoolFormer", {"size": box(40, 40), "crop_size": 40}),
    ("PoolFormer", {"size": box(40, 60), "crop_size": 40, "crop_pct": 0.8}),
    ("PoolFormer", {"size": 40, "do_center_crop": False}),
    ("PoolFormer", {"size": 40, "crop_size": 40, "crop_pct": None}),
    ("Levit", {"size": 50, "crop_size": 50}),
    ("Levit", {"size": box(50, 50), "crop_size": 40}),
    ("Sam", {"size": {"longest_edge": 75}, "pad_size": box(80, 80)}),
    ("Sam", {"size": {"longest_edge": 75}, "do_pad": False}),
    ("Detr", {"size": 64, "max_size": 100}),
    ("Detr", {"size": 200}),
    ("Detr", {"size": EDGES, "pad_size": box(100, 120)}),
    ("Detr", {"size": EDGES, "pad_size": box(100, 120), "pad_and_return_pixel_mask": False}),
    ("Detr", {"size": WITHIN}),
    ("Detr", {"size": box(40, 56)}),
    ("Yolos", {"size": {"shortest_edge": 64, "longest_edge": 300}}),
    ("Yolos", {"size": {"shortest_edge": 100, "longest_edge": 150}}),
    ("Yolos", {"size": WITHIN}),
    ("RTDetr", {"size": WITHIN, "do_pad": True, "pad_size": box(60, 80), "do_normalize": True}),
    ("Segformer", {"size": 40, "reduce_labels": True}),
    ("DPT", {"size": 70, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("DPT", {"size": 48, "ensure_multiple_of": 32}),
    ("DPT", {"size": 50, "do_pad": True, "size_divisor": 7}),
    ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 14}),
]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    random = np.random.default_rng(0)
    for index, shape in enumerate(SHAPES):
        noise = random.integers(256, size=(*shape, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{index}.png")
    return sorted(folder.iterdir())


def assert_alike(theirs, pictures, folder, inputs=DYNAMIC):
    for path in pictures:
        feed = load(path, inputs, model=folder / "model.onnx").calibration[0]
        with Image.open(path) as image:
            expected = theirs(image)
        for name, values in feed.items():
            np.testing.assert_allclose(values[0], expected[name][0], rtol=1e-6, atol=2e-6)


def configure(folder, **config):
    write(folder / "preprocessor_config.json", json.dumps(config))


@pytest.mark.parametrize("name", TILED)
def test_a_picture_that_is_split_into_tiles_gives_the_one_of_its_whole(tmp_path, name):
    """They resize twice, so only a smooth picture comes out alike."""
    coarse = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((300, 200), Image.BICUBIC).save(path := tmp_path / "a.png")
    configure(tmp_path, image_processor_type=f"{name}ImageProcessor")
    feed = load(path, DYNAMIC, model=tmp_path / "model.onnx").calibration[0]
    tiles = processor(f"{name}ImageProcessorPil")(Image.open(path))["pixel_values"][0]
    np.testing.assert_allclose(feed["pixel_values"][0], tiles[-1], atol=0.03)


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in CLASSES), *VARIANTS])
def test_feeds_are_those_of_transformers(tmp_path, pictures, name, settings):
    theirs = processor(f"{name}ImageProcessorPil", **settings)
    # As written, so that absent keys and old spellings are ours to fill in.
    configure(tmp_path, image_processor_type=f"{name}ImageProcessor", **settings)
    assert_alike(theirs, pictures if settings else pictures[1:3], tmp_path)
    if None not in settings.values():  # Saving drops some nulls, and so changes the processor.
        theirs.save_pretrained(tmp_path)
        assert_alike(theirs, pictures[1:3], tmp_path)


@pytest.mark.parametrize(
    "named",
    [
        {"image_processor_type": "LevitImageProcessorFast"},
        {"image_processor_type": "LevitImageProcessorPil"},
        {"feature_extractor_type": "LevitFeatureExtractor"},
        {"size": 224},
    ],
)
def test_a_class_is_known_by_any_of_its_names_or_by_the_model_type(tmp_path, pictures, named):
    configure(tmp_path, **named)
    write(
        tmp_path / "config.json", json.dumps({"model_type": "levit" if "size" in named else "vit"})
    )
    assert_alike(processor("LevitImageProcessorPil"), pictures[1:3], tmp_path)


def test_a_timm_config_with_no_type_is_followed(tmp_path, pictures):
    config = {"do_resize": True, "size": {"shortest_edge": 235}, "resample": 3}
    config |= {"do_center_crop": True, "crop_size": box(224, 224), "do_rescale": True}
    config |= {"rescale_factor": 1 / 255, "do_normalize": True}
    config |= {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    configure(tmp_path, **config)
    assert_alike(processor("BitImageProcessorPil", **config), pictures, tmp_path)


@pytest.mark.parametrize("settings", [{}, {"pad_size": box(100, 120)}])
def test_the_pixel_mask_marks_the_padding(tmp_path, pictures, settings):
    theirs = processor("DetrImageProcessorPil", size=EDGES, **settings)
    theirs.save_pretrained(tmp_path)
    inputs = [*DYNAMIC, spec("pixel_mask", "n", "h", "w", dtype="int64")]
    assert_alike(theirs, pictures, tmp_path, inputs)


def test_sam_fits_and_pads_to_a_model_of_another_size(tmp_path, pictures):
    processor("SamImageProcessorPil").save_pretrained(tmp_path)
    theirs = processor("SamImageProcessorPil", size={"longest_edge": 64}, pad_size=box(64, 64))
    assert_alike(theirs, pictures, tmp_path, [spec("pixel_values", 1, 3, 64, 64)])


def test_do_convert_rgb_lays_transparent_pictures_on_white(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(30, 50, 4), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    theirs = processor("CLIPImageProcessorPil")
    theirs.save_pretrained(tmp_path)
    assert_alike(theirs, [tmp_path / "a.png"], tmp_path)


def test_settings_nested_by_a_processor_are_found(tmp_path, pictures):
    theirs = processor("SamImageProcessorPil", size={"longest_edge": 64}, pad_size=box(64, 64))
    processor("SamProcessor", image_processor=theirs).save_pretrained(tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    assert_alike(theirs, pictures[1:3], tmp_path)
