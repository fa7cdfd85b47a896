import numpy as np
import pytest
from PIL import Image

from quantize_cli.data.preprocess.geometry import land
from quantize_cli.data.preprocess.image_steps import ImageSteps
from tests.data.support import load, spec


def fed(folder, image, shape, resize):
    image.save(folder / "a.png")
    found = load(folder / "a.png", [spec("x", 1, 3, *shape)], resize=resize, pixel_range=255)
    return found.calibration[0]["x"][0, 0]


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox", "letterbox-corner", "pad"])
@pytest.mark.parametrize("picture", [(60, 150), (130, 70)])
def test_a_box_mapped_by_scale_and_offset_is_where_its_pixels_are(tmp_path, resize, picture):
    image = Image.new("RGB", picture[::-1])
    corner = np.array(picture) // 2 - (15, 20)
    image.paste("white", (*corner[::-1].tolist(), *(corner[::-1] + 25).tolist()))
    white = np.argwhere(fed(tmp_path, image, (80, 96), resize) > 127)
    landing = land(picture, ImageSteps((80, 96), resize))
    expected = np.array([corner, corner + 25]) * landing.scale + landing.offset
    np.testing.assert_allclose([white.min(0), white.max(0) + 1], expected, atol=1)


def test_letterbox_corner_truncates_and_pads_right_and_below(tmp_path):
    wide = fed(tmp_path, Image.new("RGB", (10, 7)), (4, 4), "letterbox-corner")
    assert wide.tolist() == [[0] * 4] * 2 + [[114] * 4] * 2
    tall = fed(tmp_path, Image.new("RGB", (7, 10)), (4, 4), "letterbox-corner")
    np.testing.assert_array_equal(tall, wide.T)


@pytest.mark.parametrize(("size", "width"), [((100, 16), 50), ((10, 3), 27), ((1, 99), 1)])
def test_pad_keeps_each_lines_own_width_where_the_model_fixes_only_the_height(
    tmp_path, size, width
):
    line = fed(tmp_path, Image.new("RGB", size, "white"), (8, "w"), "pad")
    np.testing.assert_array_equal(line, np.full((8, width), 255))


def test_a_thin_strip_is_cropped_without_enlarging_all_of_it(tmp_path):
    strip = Image.new("RGB", (4000, 1))
    strip.paste("white", (1990, 0, 2010, 1))
    assert (fed(tmp_path, strip, (224, 224), "crop") == 255).all()
