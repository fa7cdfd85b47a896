"""Single files are replaced only if the tool wrote them and they are unchanged, or with -o."""

from pathlib import Path

import onnx
import pytest

RUN = "model.onnx", "--data", "samples.npy", "--effort", "fast"
OUTPUT = Path("model.int8.onnx")


def resaved(path, without=None):
    model = onnx.load(path)
    model.doc_string = "Edited."
    kept = {x.key: x.value for x in model.metadata_props if x.key != without}
    onnx.helper.set_model_props(model, kept)
    onnx.save(model, path)
    return path.read_bytes()


@pytest.mark.parametrize("more", [(), ("--output-dir", ".")])
def test_another_tools_file_or_an_edited_one_is_replaced_only_when_named(project, cli, more):
    OUTPUT.write_bytes(theirs := Path("model.onnx").read_bytes())
    done = cli(*RUN, *more)
    assert (done.returncode, OUTPUT.read_bytes()) == (2, theirs)
    assert "--output" in done.stderr
    assert [cli(*RUN, "-o", OUTPUT).returncode, cli(*RUN, *more).returncode] == [0, 0]
    edited = resaved(OUTPUT)
    assert (cli(*RUN, *more).returncode, OUTPUT.read_bytes()) == (2, edited)
    assert not list(project.glob("*.bak"))


def test_a_model_from_a_release_with_no_checksums_is_kept_as_a_copy(project, cli):
    cli(*RUN)
    earlier = resaved(OUTPUT, without="quantize.checksum")
    assert "model.int8.onnx.bak" in cli(*RUN).stdout
    assert OUTPUT.read_bytes() != Path("model.int8.onnx.bak").read_bytes() == earlier


@pytest.mark.parametrize("name", ["r.md", "r.html", "r.json", "r.toml"])
def test_a_report_or_saved_settings_replace_only_their_own_kind(project, cli, name):
    path, flag = Path(name), "--save-config" if name == "r.toml" else "--report"
    path.write_text("Mine")
    assert (cli(*RUN, flag, name).returncode, path.read_text()) == (2, "Mine")
    path.write_text("")
    assert cli(*RUN, flag, name).returncode == 0
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli(*RUN, flag, name).returncode == 0
    own = path.read_text()
    path.write_text(own.replace("int8", "edit", 1))
    assert cli(*RUN, flag, name).returncode == 2
    path.write_text(earlier := own.rpartition("checksum")[0])
    assert cli(*RUN, flag, name).returncode == 0
    assert [file.read_text() for file in project.glob("*.bak")] == [earlier]
