import io
import os
import re
from pathlib import Path

import onnx
import pytest

import quantize_cli
from quantize_cli import InputError, analyze, compare, quantize


class Reader:
    """Shaped like onnxruntime's CalibrationDataReader."""

    def __init__(self, rows):
        self.feeds = ({"x": row[None]} for row in rows)

    def get_next(self):
        return next(self.feeds, None)


def test_every_public_name_exists_and_no_other_is_made_up():
    assert all(hasattr(quantize_cli, name) for name in quantize_cli.__all__)
    assert not hasattr(quantize_cli, "checked_options")


def test_the_api_writes_what_the_command_writes_and_prints_nothing(cli, project, capfd):
    cli("model.onnx", "--data=samples.npy", "--method=kl", "--min-sqnr=20", "-o", "command.onnx")
    result = quantize("model.onnx", "samples.npy", method="kl", min_sqnr=20)
    assert capfd.readouterr() == ("", "")
    assert (result.status, result.output) == ("ok", "model.int8.onnx")
    assert Path(result.output).read_bytes() == Path("command.onnx").read_bytes()


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: Reader(rows).feeds, Reader])
def test_a_model_in_memory_comes_back_in_a_file_object(project, tiny_proto, tiny_samples, wrap):
    before, buffer = tiny_proto.SerializeToString(), io.BytesIO()
    result = quantize(tiny_proto, wrap(tiny_samples), output=buffer, effort="fast")
    assert (result.status, result.output) == ("ok", None)
    assert result.sqnr_db > 25
    assert len(buffer.getvalue()) == result.size.quantized_bytes
    assert onnx.load_from_string(buffer.getvalue()).graph.output == tiny_proto.graph.output
    assert tiny_proto.SerializeToString() == before
    assert sorted(os.listdir()) == ["model.onnx", "samples.npy"]


def test_a_model_in_memory_with_no_output_says_that_nothing_was_written(tiny_proto, tiny_samples):
    result = quantize(tiny_proto, tiny_samples, effort="fast")
    assert result.output is None
    assert any("output=" in warning for warning in result.warnings)


def test_a_missed_gate_is_a_status_and_writes_nothing(tiny_proto, tiny_samples):
    buffer = io.BytesIO()
    result = quantize(tiny_proto, tiny_samples, output=buffer, effort="fast", max_size="1KB")
    assert (result.status, result.exit_code, buffer.getvalue()) == ("gate_missed", 1, b"")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": b"bytes"}, "onnx.ModelProto"),
        ({"model": "absent.onnx"}, "absent.onnx"),
        ({"output": io.StringIO()}, "'wb'"),
        ({"output": "samples.npy"}, "--data"),
        ({"stats": "model.onnx"}, "an input model"),
        ({"min_snqr": 3}, "min_sqnr"),
    ],
)
def test_bad_input_raises(project, arguments, message):
    with pytest.raises(InputError, match=message):
        quantize(**{"model": "model.onnx", "data": "samples.npy"} | arguments)


def test_a_model_compared_with_itself_is_exact(tiny_proto, tiny_samples):
    result = compare(tiny_proto, tiny_proto, tiny_samples)
    assert (result.sqnr_db, result.size.ratio) == (200, 1)


def test_analyze_ranks_the_worst_layer_first(tiny_proto, tiny_samples):
    layers = analyze(tiny_proto, tiny_samples, effort="fast").layers
    assert {layer.name for layer in layers} == {"hidden", "head"}
    assert layers[0].alone_db <= layers[1].alone_db


def test_the_examples_in_the_manual_run(project):
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert isinstance(names["quantized"], onnx.ModelProto)
    assert os.path.exists("model.int8.onnx")
