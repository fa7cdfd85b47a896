import json

import numpy as np
import pytest
from PIL import Image

from tests.data.support import load, spec, write

SETTINGS = {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.8}
SETTINGS |= {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(("mode", "width"), [("center", 60), ("squash", 40)])
def test_pictures_are_prepared_as_timms_config_says(tmp_path, mode, width, is_named):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype="u1"))
    picture.save(tmp_path / "a.png")
    config = {"architecture": "resnet18", "pretrained_cfg": SETTINGS | {"crop_mode": mode}}
    path = write(tmp_path / "config.json", json.dumps(config))
    how = {"preprocess": str(path)} if is_named else {"model": tmp_path / "model.onnx"}
    (feed,) = load(tmp_path / "a.png", [spec("x", 1, 3, "h", "w")], **how).check
    left = (width - 32) // 2
    pixels = np.asarray(picture.resize((width, 40), Image.BICUBIC))[4:36, left : left + 32] / 255
    expected = (pixels - SETTINGS["mean"]) / SETTINGS["std"]
    np.testing.assert_allclose(feed["x"][0].transpose(1, 2, 0), expected, atol=1e-5)
