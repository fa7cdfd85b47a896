from pathlib import Path

import numpy as np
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


@pytest.mark.parametrize(
    "words",
    [
        "split.onnx --data samples.npy -o weights.onnx",
        "split.onnx --data samples.npy --stats weights.onnx",
        "model.onnx --data samples.npy --report config.json",
        "model.onnx --data folder -o folder/a.npy",
        "model.onnx -o calibration_data/a.npy",
        "json.onnx --data samples.npy --report weights.json",
        "compare model.onnx json.onnx --data samples.npy --report weights.json",
        "analyze split.onnx --data samples.npy -o weights.onnx",
    ],
)
def test_nothing_that_a_run_reads_is_replaced(project, cli, tiny_samples, words):
    for model, data in (("split.onnx", "weights.onnx"), ("json.onnx", "weights.json")):
        onnx.save(onnx.load("model.onnx"), model, save_as_external_data=True, location=data)
    for folder in ("folder", "calibration_data"):
        Path(folder).mkdir()
        np.save(f"{folder}/a.npy", tiny_samples)
    Path("config.json").write_text("{}")

    def contents():
        return {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}

    before, done = contents(), cli(*words.split())
    assert (done.returncode, contents()) == (2, before)
    assert "because it is also" in done.stderr
