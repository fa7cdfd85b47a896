"""A second run into an earlier output."""

import json
import os
from pathlib import Path

import onnx
import pytest

import quantize_cli
from quantize_cli import InputError
from quantize_cli.folder.manifest import MANIFEST
from tests.models import folders

MODEL = Path("out/onnx/model.onnx")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders.sentences(tmp_path / "texts.txt")
    folder = folders.sentence_encoder(Path("source"))
    (folder / "README.md").write_text("The float model")
    return folder


def quantize(**options):
    fast = {"effort": "fast", "threads": 1, "samples": 4}
    return quantize_cli.quantize("source", "texts.txt", output="out", **fast, **options)


def edit(path):
    model = onnx.load(path)
    model.doc_string = "Edited."
    onnx.save(model, path)
    return path.read_bytes()


def test_edits_a_repository_and_permissions_outlast_the_next_run(source):
    quantize()
    Path("out/README.md").write_text("Scores that took a day")
    Path("out/modules.json").write_text("[ ]")
    Path("out/.git/refs/heads").mkdir(parents=True)
    modes = {Path("out"): 0o750, Path("out/onnx"): 0o700, MODEL: 0o640}
    for path, mode in modes.items():
        path.chmod(mode)
    (source / "README.md").write_text("With a typo mended")
    for weights in ("int4", "int8"):
        before, result = MODEL.read_bytes(), quantize(weights=weights)
        assert MODEL.read_bytes() != before
        assert Path("out/README.md").read_text() == "Scores that took a day"
        assert Path("out/modules.json").read_text() == "[ ]"
        assert "Kept as you edited them" in result.notes[-1]
    assert Path("out/.git/refs/heads").is_dir()
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


def test_an_edited_model_or_a_clash_with_a_changed_source_stops_the_run(source):
    quantize()
    Path("out/modules.json").write_text("[ ]")
    (source / "modules.json").write_text("[  ]")
    with pytest.raises(InputError, match=r"modules\.json: is a file that quantize did not write"):
        quantize()
    Path("out/modules.json").unlink()
    edited = edit(MODEL)
    with pytest.raises(InputError, match=r"model\.onnx: .* or that was changed since"):
        quantize()
    assert MODEL.read_bytes() == edited


def test_variants_stay_while_the_float_model_is_the_same(source):
    quantize(variants="q8,q4")
    (source / "README.md").write_text("With a typo mended")
    quantize(variants="fp16")
    quantize()
    assert len(os.listdir("out/onnx")) == 4
    assert Path("out/README.md").read_text() == "With a typo mended"
    edit(source / "onnx/model.onnx")
    (result,) = quantize(variants="fp16")
    assert os.listdir("out/onnx") == ["model_fp16.onnx"]
    assert "Removed, as out of date: onnx/model.onnx" in result.notes[-1]


def test_a_folder_with_the_first_manifest_is_renewed_and_nothing_in_it_is_lost():
    quantize()
    manifest = json.loads(Path("out", MANIFEST).read_text())
    Path("out", MANIFEST).write_text(
        json.dumps({"format": manifest["format"], "version": 1, "files": manifest["files"]})
    )
    Path("out/README.md").write_text("Scores that took a day")
    edited = edit(MODEL)
    assert "model.onnx.bak" in quantize().notes[-1]
    quantize()
    assert Path("out/README.md").read_text() == "Scores that took a day"
    assert [x.read_bytes() for x in Path("out").rglob("*.bak*")] == [edited]


def test_a_manifest_does_not_lead_out_of_its_folder(source):
    quantize()
    manifest = json.loads(Path("out", MANIFEST).read_text())
    manifest["files"].append("../source/README.md")
    manifest["sha256"]["../source/README.md"] = manifest["sha256"]["README.md"]
    Path("out", MANIFEST).write_text(json.dumps(manifest))
    quantize()
    assert (source / "README.md").is_file()


def test_an_earlier_runs_samples_settings_and_statistics_are_not_published(source, cli):
    folders.sentences(source / "tickets.txt")
    (source / "onnx/model.onnx").chmod(0o600)
    saving = "--save-config", source / "run.toml", "--stats", source / "ranges.gz"
    for more in (("--data", source / "tickets.txt", *saving), ("--data", "texts.txt")):
        assert cli(source, "-o", "out", "--effort", "fast", *more).returncode == 0
    assert set(os.listdir(source)) - set(os.listdir("out")) == {
        "tickets.txt",
        "run.toml",
        "ranges.gz",
    }
    assert "tickets" not in Path("out", MANIFEST).read_text()
    assert MODEL.stat().st_mode & 0o777 == 0o600
