"""The choice among exporters. They need torch, so small programs stand in for them here."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantize_cli
from quantize_cli import InputError
from quantize_cli.hub.exporters import Exporter, Safetensors
from quantize_cli.hub.genai import suit_genai
from tests.models import folders

COPIES = """
import os, shutil, sys
source, weights, output = sys.argv[1:]
assert not {"modeling.py", "pytorch_model.bin"} & set(os.listdir(weights))
assert os.environ["HF_HUB_OFFLINE"] == "1"
shutil.copytree(source, output)
"""
LOGITS = """
import sys
import numpy as np
from tests.models import folders
np.save(sys.argv[3], folders.prompt_logits({file!r}, np.load(sys.argv[2])))
"""


@pytest.fixture
def exporters(tmp_path, monkeypatch):
    """Makes checkpoint/, and gives a function that installs exporters of the named exports."""
    right = folders.causal(tmp_path / "right")
    folders.causal(tmp_path / "wrong", layers=1)
    shutil.copytree(right, tmp_path / "halved")
    folders.in_type(tmp_path / "halved/model.onnx", onnx.TensorProto.FLOAT16)
    shutil.copytree(right, tmp_path / "checkpoint", ignore=shutil.ignore_patterns("*.onnx"))
    for name in ("model.safetensors", "modeling.py", "pytorch_model.bin"):
        (tmp_path / "checkpoint" / name).write_text("never read")
    (tmp_path / "copies.py").write_text(COPIES)
    (tmp_path / "logits.py").write_text(LOGITS.format(file=str(right / "model.onnx")))
    monkeypatch.setattr("quantize_cli.hub.own_logits.__file__", str(tmp_path / "logits.py"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[2]}")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def install(*names):
        def row(name):
            return Exporter(name, "copies", lambda x, output: (tmp_path / name, x.folder, output))

        absent = Exporter("absent", "no_such_exporter", lambda *_: ())
        monkeypatch.setattr("quantize_cli.stages.export.EXPORTERS", [absent, *map(row, names)])

    return install


def test_the_first_export_that_matches_the_checkpoint_is_taken(exporters, tmp_path):
    exporters("crashing", "wrong", "halved", "right")
    folders.sentences(private := tmp_path / "checkpoint/texts.txt")
    (tmp_path / "checkpoint/notes.txt").symlink_to(tmp_path / "copies.py")
    result = quantize_cli.quantize(tmp_path / "checkpoint", private, weights="int4", effort="fast")
    assert (result.model, result.output) == (str(tmp_path / "checkpoint"), "checkpoint.int4")
    assert result.notes[0].startswith("Passed over crashing: FileNotFoundError")
    assert result.notes[1].startswith("Passed over wrong: its logits are not those of transformers")
    assert result.notes[2] == "Exported by halved. Its logits match those of transformers."
    written = {x.name for x in Path(result.output).iterdir()}
    settings = {"config", "tokenizer", "tokenizer_config", "genai_config", "quantize_manifest"}
    assert written == {"model.onnx", *(f"{name}.json" for name in settings)}
    assert folders.cache_type(folders.session(f"{result.output}/model.onnx")) == np.float32


@pytest.mark.parametrize(
    ("installed", "config", "message"),
    [
        ((), {}, r'has only safetensors.*"\.\[export\]"'),
        (
            ("wrong",),
            {"auto_map": {}},
            "cannot be exported. wrong: its logits .* own code, which is never run",
        ),
        (("right",), {"quantization_config": {"bits": 4}}, "quantized already"),
    ],
)
def test_what_cannot_be_exported_gets_one_line(installed, config, message, exporters, tmp_path):
    exporters(*installed)
    file = tmp_path / "checkpoint/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(InputError, match=message) as raised:
        quantize_cli.quantize(tmp_path / "checkpoint")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("architecture", "is_embedder", "task"),
    [
        ("Qwen3ForCausalLM", False, "text-generation-with-past"),
        ("Qwen3ForCausalLM", True, "feature-extraction"),
        ("WhisperForConditionalGeneration", False, "automatic-speech-recognition-with-past"),
        ("BertForTokenClassification", False, "token-classification"),
    ],
)
def test_the_architecture_decides_what_is_exported(architecture, is_embedder, task):
    assert Safetensors(Path(), {"architectures": [architecture]}, is_embedder).task == task


def test_an_export_gets_the_settings_that_genai_needs(tmp_path):
    source = folders.causal(tmp_path / "lm")
    suit_genai(source, {"n_positions": 512, "eos_token_id": 2, "vocab_size": folders.WORDS})
    config = json.loads((source / "genai_config.json").read_text())
    model, sizes = config["model"], ("num_hidden_layers", "num_key_value_heads", "head_size")
    assert (model["type"], model["context_length"], model["eos_token_id"]) == ("decoder", 512, [2])
    assert [model["decoder"][x] for x in sizes] == [2, folders.KV_HEADS, folders.SIZE]
    assert config["search"] == {"past_present_share_buffer": False, "max_length": 512}
