import numpy as np
import pytest

from quantize_cli import InputError
from quantize_cli.recipe.keywords import flag_name
from tests.data.support import load, spec, write

PICTURE = [spec("x", 1, 3, 4, 4)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mean", (0.45,)),
        ("preprocess", "imagenet"),
        ("bgr", True),
        ("size", (4, 4)),
        ("max_length", 8),
        ("text_column", "text"),
        ("sample_rate", 8000),
    ],
)
def test_an_option_that_arrays_would_ignore_is_refused(name, value):
    with pytest.raises(InputError, match=f"{flag_name(name)} would have no effect"):
        load(np.ones((2, 3, 4, 4), "f"), PICTURE, **{name: value})


def test_an_option_may_be_for_only_some_of_the_data(tmp_path):
    picture = write(tmp_path / "a.ppm", b"P6 1 1 255 abc")
    samples = load(np.ones((2, 3, 4, 4), "f"), PICTURE, eval_data=picture, mean=(97,))
    assert samples.check[0]["x"][0, :, 0, 0].tolist() == [0, 1, 2]
