import onnx
import pytest

from quantize_cli import quantize
from quantize_cli.errors import InputError
from tests.models import traps


@pytest.mark.parametrize("name", ["model.onnx", "soft.onnx", "hard.onnx", "weights.bin"])
def test_an_output_that_would_destroy_the_input_is_refused(tmp_path, name):
    source = tmp_path / "model.onnx"
    proto, samples = traps.CASES["plain_cnn"]()
    onnx.save(proto, source, save_as_external_data=True, location="weights.bin")
    (tmp_path / "soft.onnx").symlink_to(source)
    (tmp_path / "hard.onnx").hardlink_to(source)
    with pytest.raises(
        InputError, match=r"cannot be the output, because it is also (an input model|the weights)"
    ):
        quantize(source, samples, output=tmp_path / name)
    assert quantize(source, samples, output=tmp_path / "new.onnx", effort="fast").status == "ok"


def test_an_output_that_is_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        quantize(*traps.CASES["plain_cnn"](), output=tmp_path)
