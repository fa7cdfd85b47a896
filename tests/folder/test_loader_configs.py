import json
import os
from pathlib import Path

import onnx
import pytest

import quantize_cli
from tests.models import folders

FAST = {"effort": "fast", "threads": 1, "samples": 4, "output": "out"}


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders.sentences(tmp_path / "texts.txt")


def section():
    return json.loads(Path("out/config.json").read_text())["transformers.js_config"]


@pytest.mark.parametrize("limit", [None, 70_000])
def test_the_config_asks_for_the_data_files_that_are_there(limit, monkeypatch):
    source = folders.sentence_encoder(Path("source"))
    model = onnx.load(source / "onnx/model.onnx")
    for index, tensor in enumerate(x for x in model.graph.initializer if len(x.raw_data) > 4096):
        onnx.external_data_helper.set_external_data(tensor, "model.onnx_data" + "_1" * (index > 1))
    onnx.save(model, source / "onnx/model.onnx")
    stale = {"use_external_data_format": {"model.onnx": 2}, "kv_cache_dtype": "float16"}
    loader = stale | {"dtype": "q4", "device_config": {"webgpu": stale | {"other": 1}}}
    folders.with_configs(source, config={"transformers.js_config": loader})
    if limit:
        monkeypatch.setattr("quantize_cli.graph.save.INLINE_LIMIT", limit)
    quantize_cli.quantize(source, "texts.txt", **FAST)
    data = ["model.onnx_data", "model.onnx_data_1"] if limit else []
    assert sorted(os.listdir("out/onnx")) == ["model.onnx", *data]
    asked = {"use_external_data_format": {"model.onnx": 2}} if limit else {}
    assert section() == {"dtype": "fp32", "device_config": {"webgpu": {"other": 1}}} | asked


def test_the_genai_config_of_variants_names_a_file_that_is_there():
    quantize_cli.quantize(folders.genai(Path("source")), "texts.txt", variants="q4", **FAST)
    config = json.loads(Path("out/genai_config.json").read_text())
    assert config["model"]["decoder"]["filename"] == "onnx/model_q4.onnx"
    assert Path("out/onnx/model_q4.onnx").is_file()


def test_variants_keep_their_config_after_a_plain_run_into_their_folder():
    source = folders.causal(Path("source"))
    for variants in ("q4", None):
        quantize_cli.quantize(source, "texts.txt", variants=variants, **FAST)
    assert section() == {"dtype": "q4"}
