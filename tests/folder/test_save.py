import json
import os
import shutil
from pathlib import Path

import pytest

import quantize_cli
from quantize_cli import InputError
from quantize_cli.folder.manifest import MANIFEST, written_files
from tests.models import folders

FAST = {"effort": "fast", "threads": 1, "samples": 4}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders.sentences(tmp_path / "texts.txt")
    return folders.encoder_decoder(Path("t5-1.1"))


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def test_the_output_has_the_same_names_less_other_weights_and_the_samples(source):
    for name in ("model.safetensors", "2_Dense/model.safetensors", "decoder_model.onnx", ".git/x"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("unread")
    shutil.copy("texts.txt", source)
    before = contents(source)
    result = quantize_cli.quantize(source, source / "texts.txt", **FAST)
    assert result.output == "t5-1.1.int8"
    left_out = map(Path, ("model.safetensors", "decoder_model.onnx", ".git/x", "texts.txt"))
    assert contents(result.output).keys() == before.keys() - set(left_out) | {Path(MANIFEST)}
    assert contents(result.output).keys() == {*written_files(Path(result.output)), Path(MANIFEST)}
    assert contents(source) == before


def test_a_missed_gate_leaves_an_earlier_output_and_a_new_one_keeps_the_users_files(source):
    first = quantize_cli.quantize(source, "texts.txt", output="out", **FAST)
    Path("out/notes.txt").write_text("mine")
    before = contents("out")
    missed = quantize_cli.quantize(source, "texts.txt", output="out", max_size=10, **FAST)
    assert (missed.status, contents("out")) == ("gate_missed", before)
    second = quantize_cli.quantize(source, "texts.txt", output="out", weights="int4", **FAST)
    assert second.size.quantized_bytes < first.size.quantized_bytes
    assert contents("out").keys() == before.keys()
    assert sorted(os.listdir()) == ["out", "t5-1.1", "texts.txt"]


def test_a_failure_while_swapping_puts_the_earlier_output_back(source, monkeypatch):
    quantize_cli.quantize(source, "texts.txt", output="out", **FAST)
    before, rename = contents("out"), Path.rename

    def failing(path, target):
        if path.parent.name == "folder" and path.name == MANIFEST:
            raise OSError(28, "No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(InputError, match="No space left"):
        quantize_cli.quantize(source, "texts.txt", output="out", weights="int4", **FAST)
    assert contents("out") == before


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("theirs", "quantize did not write"),
        ("t5-1.1/small", "is in the model's own folder"),
        ("link/small", "is in the model's own folder"),
        (".", "holds the model's own folder"),
        ("t5-1.1", "also an input model"),
        ("out.onnx", "a folder's output is a folder"),
        ("theirs/file", "is a file"),
        ("absent/out", "there is no folder absent"),
    ],
)
def test_outputs_that_are_refused(output, message, source):
    Path("theirs").mkdir()
    Path("theirs/file").write_text("theirs")
    Path("link").symlink_to(source)
    with pytest.raises(InputError, match=message):
        quantize_cli.quantize(source, "texts.txt", output=output, **FAST)
    assert contents("theirs") == {Path("file"): b"theirs"}


def test_a_report_cannot_replace_a_file_of_the_folder(source, cli):
    before = contents(source)
    done = cli(source, "--data", "texts.txt", "--report", source / "generation_config.json")
    assert (done.returncode, contents(source)) == (2, before)


def test_skip_existing_notices_a_changed_config_option_or_lost_file(source):
    def status(**options):
        return quantize_cli.quantize(
            source, "texts.txt", skip_existing=True, **FAST, **options
        ).status

    assert [status(), status()] == ["ok", "skipped"]
    (source / "README.md").write_text("new")
    assert [status(), status()] == ["ok", "skipped"]
    Path("t5-1.1.int8/tokenizer.json").unlink()
    assert [status(), status(form="standard"), status(form="standard")] == ["ok", "ok", "skipped"]


def test_a_hub_caches_links_are_followed_and_no_others(tmp_path):
    snapshot = folders.genai(tmp_path / "models--lm/snapshots/abc")
    (blobs := tmp_path / "models--lm/blobs").mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    folders.sentences(tmp_path / "private.txt")
    (snapshot / "stray.txt").symlink_to(tmp_path / "private.txt")
    shutil.copy(tmp_path / "private.txt", tmp_path / "texts.txt")
    result = quantize_cli.quantize(
        snapshot, tmp_path / "texts.txt", output=tmp_path / "out", **FAST
    )
    assert not any(x.is_symlink() for x in (tmp_path / "out").iterdir())
    assert (tmp_path / "out/tokenizer.json").read_text() == (
        snapshot / "tokenizer.json"
    ).read_text()
    assert not (tmp_path / "out/stray.txt").exists()
    assert any("stray.txt" in warning for warning in result.warnings)


def test_the_commands_take_folders(source, cli):
    assert (
        cli(
            f"{source}/", "--data", "texts.txt", "--effort", "fast", "--output-dir", "all"
        ).returncode
        == 0
    )
    shown = json.loads(cli("inspect", "all/t5-1.1.int8", "--json").stdout)
    assert "encoder_model/input_ids" in json.dumps(shown)
    assert "MatMulNBits" in json.dumps(shown)
    split = folders.encoder_decoder(Path("split"), "with past")
    (same,) = json.loads(cli("compare", source, split, "--data", "texts.txt", "--json").stdout)[
        "results"
    ]
    assert same["agreement"]["percent"] == 100
    assert (
        "no such loop"
        in cli("compare", source, source / "encoder_model.onnx", "--data", "texts.txt").stderr
    )
    assert cli("analyze", source, "--data", "texts.txt", "--samples", "4").returncode == 0
    assert Path("t5-1.1.overrides.toml").is_file()
    again = cli(
        source,
        "all/t5-1.1.int8",
        "--data",
        "texts.txt",
        "--effort",
        "fast",
        "--overrides",
        "t5-1.1.overrides.toml",
    )
    assert (again.returncode, "passed over, because quantize wrote it" in again.stderr) == (0, True)


@pytest.mark.parametrize(("version", "checksum"), [(1, None), (2, "ab" * 32)])
def test_a_stored_manifest_still_marks_a_folder(tmp_path, version, checksum):
    stored = Path(__file__).parents[1] / f"formats/manifest-v{version}.json"
    shutil.copy(stored, tmp_path / MANIFEST)
    files = map(Path, ("config.json", "onnx/model.onnx"))
    assert written_files(tmp_path) == dict.fromkeys(files, checksum)


def test_every_companion_is_copied_whatever_its_suffix(source):
    names = "voices.bin", "encoder_model.onnx.json", "style.pt", "a.onnx_adapter", "vocoder.onnx"
    for name in names:
        (source / name).write_text(name)
    (source / "voices.bin").chmod(0o600)
    quantize_cli.quantize(source, "texts.txt", output="out", **FAST)
    assert [Path("out", name).read_text() for name in names] == list(names)
    assert Path("out/voices.bin").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("place", "data"), [("calibration_data", ()), ("", ("--data", "."))], ids=["unasked", "beside"]
)
def test_samples_and_reports_stay_out_of_the_output(source, cli, monkeypatch, place, data):
    (source / place).mkdir(exist_ok=True)
    shutil.copy("texts.txt", source / place)
    expected = {x.name for x in source.iterdir()} - {"texts.txt", place} | {MANIFEST}
    monkeypatch.chdir(source)
    reports = [word for kind in ("json", "md", "html") for word in ("--report", f"r.{kind}")]
    for more in (reports, ()):
        assert (
            cli(".", *data, "-o", "../out", "--effort", "fast", "--samples", 4, *more).returncode
            == 0
        )
    assert set(os.listdir("../out")) == expected
