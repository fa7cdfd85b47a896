import errno
import os
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest

from quantize_cli.errors import InputError, ToolError
from quantize_cli.graph import save
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.save import staged
from quantize_cli.stages.load import load_model
from tests.graph.support import assert_same, net, run
from tests.models import more_traps, traps
from tests.models.traps import ROWS


@pytest.fixture
def model():
    return prepare(load_model(more_traps.CASES["nested_ifs"]()[0]).model)


@pytest.fixture(params=["inline", "external"])
def layout(request, monkeypatch):
    if request.param == "external":
        monkeypatch.setattr(save, "INLINE_LIMIT", 1000)
    return request.param


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    return tmp_path / "out.onnx"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def write(model, path):
    with staged(model, path) as file:
        file.commit()
    return file


def test_a_model_runs_before_and_after_it_is_committed(model, layout, output):
    feeds = more_traps.CASES["nested_ifs"]()[1][:6]
    expected = run(model, feeds)
    with staged(model, output) as file:
        assert_same(run(file.path, feeds), expected)
        assert output.read_bytes() == b"earlier"
        file.commit()
    assert_same(run(output, feeds), expected)
    onnx.checker.check_model(output, full_check=True)
    assert len(contents(output.parent)) == (1 if layout == "inline" else 2)
    assert file.size == sum(map(len, contents(output.parent).values())) == load_model(output).size
    assert not onnx.load(output).graph.value_info


def test_the_bytes_do_not_depend_on_the_name_or_the_run(layout, tmp_path):
    for name in "a", "longer":
        (tmp_path / name).mkdir()
        model = prepare(load_model(traps.CASES["plain_cnn"]()[0]).model)
        write(model, tmp_path / name / f"{name}.onnx")
    first, second = contents(tmp_path / "a"), contents(tmp_path / "longer")
    assert first.pop("a.onnx") == second.pop("longer.onnx")
    assert first == second


def test_a_streamed_file_is_what_protobuf_would_write(model, output):
    model.doc_string, model.graph.doc_string = "before the graph", "after the weights"
    model.metadata_props["after"] = "the graph"
    write(model, output)
    proto = onnx.load(output)
    assert output.read_bytes() == proto.SerializeToString()
    assert (proto.doc_string, proto.graph.doc_string) == ("before the graph", "after the weights")


def test_nothing_changes_without_a_commit(model, layout, output):
    with staged(model, output):
        pass
    with pytest.raises(KeyboardInterrupt), staged(model, output):
        raise KeyboardInterrupt
    assert contents(output.parent) == {"out.onnx": b"earlier"}


def test_a_full_disk_leaves_the_earlier_output(model, layout, output, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match=r"out\.onnx.*No space left"):
        write(model, output)
    assert contents(output.parent) == {"out.onnx": b"earlier"}


def test_an_interrupted_commit_takes_its_data_file_back(model, layout, output, monkeypatch):
    def replace(draft, target):
        if target == output:
            raise KeyboardInterrupt
        os.replace(draft, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        write(model, output)
    assert contents(output.parent) == {"out.onnx": b"earlier"}


def test_two_runs_to_one_output_do_not_disturb_each_other(model, layout, output):
    proto, feeds = traps.CASES["plain_cnn"]()
    other = load_model(proto).model
    with staged(other, output) as slower:
        write(model, output)
        slower.commit()
    assert_same(run(output, feeds[:1]), run(other, feeds[:1]))


def test_without_an_output_the_file_is_only_lent(model):
    assert not write(model, None).path.parent.exists()


def test_an_invalid_result_is_a_fault_even_when_the_source_upset_the_checker(output):
    n = net()
    y = n.op("SimplifiedLayerNormalization", n.input("x", ROWS), n.noise(32))
    model = prepare(load_model(n.done(n.relu(y), None)[0]).model)
    write(model, None)
    model.graph[-1].attributes.add(ir.AttrInt64("unheard_of", 1))
    with pytest.raises(ToolError, match="unheard_of"):
        write(model, output)
    assert contents(output.parent) == {"out.onnx": b"earlier"}
