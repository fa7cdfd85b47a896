import json
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from quantize_cli import InputError
from quantize_cli.cli.config import read_config
from quantize_cli.search.saved import read_saved
from tests.harness import run
from tests.models.networks import language_model, one_fragile_layer, residual_cnn


def forbid_searching(monkeypatch):
    monkeypatch.setattr(
        "quantize_cli.stages.search.allocated", lambda *_: pytest.fail("It searched.")
    )


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (one_fragile_layer, {}),
        (language_model, {"min_sqnr": 38}),
        (language_model, {"weights": "int4", "min_sqnr": 24}),
        (residual_cnn, {"effort": "max", "min_sqnr": 54}),
        (residual_cnn, {"tune": True}),
    ],
)
def test_the_choices_give_the_same_bytes_with_no_search(case, options, monkeypatch):
    turns = iter([[2, 1]])  # Only the first rival is faster.
    monkeypatch.setattr(
        "quantize_cli.search.tune.time_interleaved", lambda *_: np.array([next(turns, [1, 2])])
    )
    first = run(case(), **options)
    assert len(set(first.precisions)) > 1 or first.precisions[0] == "weights"
    forbid_searching(monkeypatch)
    again = run(case(), choices=json.loads(json.dumps(first.result.choices)), **options)
    assert again.model.SerializeToString() == first.model.SerializeToString()


def test_a_retrained_model_gets_the_choices_and_is_checked_again(monkeypatch):
    first, (model, samples) = run(one_fragile_layer()), one_fragile_layer()
    forbid_searching(monkeypatch)
    last = [x for x in model.graph.initializer if len(x.dims) == 2][-1]
    last.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(last), last.name))
    again = run((model, samples), choices=first.result.choices)
    assert again.precisions == first.precisions
    assert again.sqnr_db() > 20
    assert run((model, samples), choices=first.result.choices, min_sqnr=99).model is None


def test_a_layer_that_is_gone_is_named():
    first, (model, samples) = run(one_fragile_layer()), one_fragile_layer()
    next(node for node in model.graph.node if node.name == "fragile").name = "fragile_2"
    with pytest.raises(InputError, match="the layer 'fragile', which this model does not have"):
        run((model, samples), choices=first.result.choices)


@pytest.mark.parametrize("flags", [["--min-sqnr", "40"], ["--variants", "q8,q4,q4f16"]])
def test_a_saved_file_replays_from_another_folder(flags, project, cli, monkeypatch):
    (project / "ci").mkdir()
    saving = "--save-config", "ci/saved.toml", "--output-dir", "first"
    assert cli("model.onnx", "--data", "samples.npy", *flags, *saving).returncode == 0
    assert tomllib.loads(Path("ci/saved.toml").read_text())["data"] == ["../samples.npy"]
    forbid_searching(monkeypatch)
    monkeypatch.chdir("ci")
    done = cli("../model.onnx", "--config", "saved.toml", "--output-dir", "../again")
    assert done.returncode == 0, done.stderr
    before, after = (
        {x.name: x.read_bytes() for x in (project / name).iterdir()} for name in ("first", "again")
    )
    assert before == after


@pytest.mark.parametrize("version", ["", "-v2"])
def test_the_stored_sample_still_makes_its_model(project, cli, version):
    stored = Path(__file__).parents[1] / f"formats/settings-with-choices{version}.toml"
    assert read_saved(read_config(stored)["choices"]).unclipped
    done = cli("model.onnx", "--config", stored, "--data", "samples.npy", "--json")
    layers = json.loads(done.stdout)["results"][0]["layers"]
    assert [layer["precision"] for layer in layers] == ["per-token", "weights"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "have version 3"),
        ({"roomy": "yes"}, "damaged"),
        ({"layers": {"fragile": "int3"}}, "must be one of"),
        ({"layers": {"fragile": "float8"}}, "which these options do not write"),
    ],
)
def test_choices_that_cannot_be_used(change, message):
    choices = {"version": 1, "method": "auto", "roomy": False, "refitted": [], "layers": {}}
    with pytest.raises(InputError, match=message):
        run(one_fragile_layer(), choices=choices | change)
