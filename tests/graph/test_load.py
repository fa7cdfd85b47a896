import hashlib
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from quantize_cli.errors import InputError
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.store import StoredTensor
from quantize_cli.stages.load import load_model
from tests.graph.support import assert_same, net, ops, prepared, run
from tests.models import more_traps, traps
from tests.models.more_traps import branch
from tests.models.traps import ROWS

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
cnn = traps.CASES["plain_cnn"]


def refusal(path):
    with pytest.raises(InputError) as caught:
        load_model(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def save_external(folder, proto=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"location": "weights.bin", "size_threshold": 0} | options
    onnx.save(proto or cnn()[0], folder / "model.onnx", save_as_external_data=True, **options)
    return folder / "model.onnx"


def set_entry(path, key, value):
    proto = onnx.load(path, load_external_data=False)
    for entry in (e for t in proto.graph.initializer for e in t.external_data if e.key == key):
        entry.value = value
    path.write_bytes(proto.SerializeToString())


def assert_is_the_cnn(path):
    proto, feeds = cnn()
    assert_same(run(load_model(path).model, feeds[:1]), run(load_model(proto).model, feeds[:1]))


def test_a_file_and_its_protobuf_have_the_same_size_and_hash(tmp_path):
    proto, path = cnn()[0], tmp_path / "model.onnx"
    content = proto.SerializeToString()
    path.write_bytes(content)
    for source in load_model(path), load_model(proto):
        assert (source.size, source.sha256) == (len(content), hashlib.sha256(content).hexdigest())
    assert proto.SerializeToString() == content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (b"just some words", "not an ONNX model"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04rest", "zip archive"),
        (pickle.dumps([1]), "pickle"),
        (b"\x08\x07", "truncated"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "model.onnx")


def test_a_model_cut_anywhere_is_called_truncated(tmp_path):
    n, path = net(), tmp_path / "model.onnx"
    content = n.done(n.dense(n.input("x", (1, 2)), 2, 2), (1, 2))[0].SerializeToString()
    for length in range(1, len(content)):
        path.write_bytes(content[:length])
        assert "truncated" in refusal(path)


def test_a_damaged_model_loads_or_is_refused_and_never_crashes(tmp_path):
    n, path, refused = net(), tmp_path / "model.onnx", 0
    content = n.done(n.conv(n.input("x", (1, 1, 2, 2)), 1, 1, 1), None)[0].SerializeToString()
    for index in range(len(content)):
        for flip in 0x01, 0x10, 0x80:
            path.write_bytes(
                content[:index] + bytes([content[index] ^ flip]) + content[index + 1 :]
            )
            try:
                load_model(path)
            except InputError:
                refused += 1
    assert refused > len(content)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    (tmp_path / "inner.onnx").touch()
    (tmp_path / "link.onnx").symlink_to(tmp_path / "gone")
    assert "no such file" in refusal(tmp_path / "absent.onnx")
    assert "a file that is gone" in refusal(tmp_path / "link.onnx")
    assert f"such as {tmp_path / 'inner.onnx'}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda m: setattr(m, "ir_version", 99), "IR version 99"),
        (lambda m: setattr(m.opset_import[0], "version", 99), "opset 99"),
        (lambda m: m.graph.node.pop(0), "nothing defines"),
        (lambda m: m.graph.node.pop(), "nothing computes"),
        (lambda m: m.graph.node.append(m.graph.node[0]), "redeclared"),
        (lambda m: m.graph.node[1].input.insert(0, m.graph.output[0].name), "cycle"),
        (lambda m: m.graph.ClearField("output"), "no outputs"),
        (lambda m: m.graph.initializer[0].ClearField("raw_data"), "has 0 bytes"),
        (lambda m: m.graph.initializer[2].dims.append(2), "and needs"),
        (lambda m: m.graph.input[0].type.map_type.SetInParent(), "is a map"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, spoil, cause):
    proto, path = cnn()[0], tmp_path / "model.onnx"
    spoil(proto)
    path.write_bytes(proto.SerializeToString())
    assert cause in refusal(path)


@pytest.mark.parametrize("name", ["constant_node_weights", "sparse_weight", "nested_ifs"])
def test_large_tensors_are_stored_wherever_they_were(name):
    model = load_model((traps.CASES | more_traps.CASES)[name]()[0]).model
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    large = [tensor for tensor in tensors if tensor.nbytes >= 16 * 1024]
    assert large
    assert all(isinstance(tensor, StoredTensor) for tensor in large)


def test_tensors_in_typed_fields_and_packed_types_keep_their_values():
    n = net()
    w, codes = n.noise(32, 256), n.rng.integers(-8, 8, (256, 255))
    n.inits.append(helper.make_tensor("w", TensorProto.FLOAT, w.shape, w.ravel()))
    n.inits.append(helper.make_tensor("codes", TensorProto.INT4, codes.shape, codes.ravel()))
    hidden = n.op("MatMul", n.input("x", ROWS), "w")
    case = n.done(n.op("MatMul", hidden, n.op("DequantizeLinear", "codes", 0.5)), None, opset=21)
    x = case[1][0]["x"]
    expected = (x @ w @ codes * 0.5).astype(np.float32)
    assert_same(run(prepared(case), [{"x": x}]), [{case[0].graph.output[0].name: expected}])


def test_every_form_of_constant_node_is_read():
    n = net()
    places = numpy_helper.from_array(np.array([[0, 1], [3, 2]]))
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(n.noise(2)), places, ROWS)
    y = n.op("Add", n.input("x", ROWS), n.op("Constant", sparse_value=sparse))
    y = n.op("Mul", y, n.op("Constant", value_floats=[0.5] * 32))
    y = n.op("Sub", y, n.op("Constant", value_float=2.0))
    y = n.op("Reshape", y, n.op("Constant", value_ints=[-1]))
    words = n.op("Constant", value_strings=["a", "b"])
    n.output(n.op("Gather", n.op("Identity", words), n.op("ArgMin", [0.0, 1.0])), None, object)
    proto, feeds = n.done(y, None)
    expected = feeds[0]["x"].copy()
    expected[[0, 3], [1, 2]] += numpy_helper.to_array(sparse.values)
    numbers, text = run(prepare(load_model(proto).model), feeds[:1])[0].values()
    np.testing.assert_allclose(numbers, expected.ravel() * 0.5 - 2, rtol=1e-6)
    assert text.tolist() == ["a"]


def test_initializers_are_dropped_from_the_inputs():
    model = load_model(traps.CASES["initializers_as_inputs"]()[0]).model
    assert ([v.name for v in model.graph.inputs], model.ir_version) == (["x"], 4)


def test_nodes_out_of_order_are_sorted():
    proto, feeds = more_traps.CASES["nested_ifs"]()
    proto.graph.node.reverse()
    assert ops(prepared((proto, feeds)))[0] == "If"


def test_a_branch_may_return_an_outer_value():
    n = net()
    x, flag = n.input("x", ROWS), n.input("flag", (), bool)
    y = branch(n, flag, lambda _: x, lambda body: body.relu(x))
    proto, feeds = n.done(y, ROWS, lambda _: {x: n.noise(*ROWS), flag: np.array(True)})
    assert_same(run(prepared((proto, feeds)), feeds[:1]), [{y: feeds[0][x]}])


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_is_read_and_counted(tmp_path, one_file):
    path = save_external(tmp_path, all_tensors_to_one_file=one_file)
    assert_is_the_cnn(path)
    assert load_model(path).size == sum(file.stat().st_size for file in tmp_path.iterdir())


def test_constant_nodes_may_have_external_data(tmp_path):
    proto, feeds = traps.CASES["constant_node_weights"]()
    expected = run(load_model(proto).model, feeds[:1])
    path = save_external(tmp_path, proto, convert_attribute=True)
    assert_same(run(load_model(path).model, feeds[:1]), expected)


def test_the_hash_covers_external_data(tmp_path):
    path, data = save_external(tmp_path), tmp_path / "weights.bin"
    before = load_model(path).sha256
    data.write_bytes(data.read_bytes()[:-4] + bytes(4))
    assert load_model(path).sha256 != before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data.unlink(), "'weights.bin' is missing"),
        (lambda data: data.write_bytes(data.read_bytes()[:-1]), "'weights.bin' is truncated"),
        (lambda data: data.write_bytes(LFS), "git lfs pull"),
        (lambda data: set_entry(data.with_name("model.onnx"), "offset", "-8"), "offset '-8'"),
        (lambda data: set_entry(data.with_name("model.onnx"), "length", "7"), "length '7'"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, spoil, cause):
    path = save_external(tmp_path)
    spoil(tmp_path / "weights.bin")
    assert cause in refusal(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "file link", "folder link"])
def test_external_data_outside_the_folder_is_not_read(tmp_path, way):
    path = save_external(tmp_path / "model")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link").symlink_to(tmp_path if way == "folder link" else outside)
    locations = {"parent": "a/../../weights.bin", "absolute": str(outside), "file link": "link"}
    set_entry(path, "location", locations.get(way, "link/weights.bin"))
    assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize("linked", [["weights.bin"], ["weights.bin", "model.onnx"]])
def test_the_links_of_a_hub_cache_are_followed(tmp_path, linked):
    path = save_external(tmp_path / "snapshots" / "revision" / "onnx")
    (tmp_path / "blobs").mkdir()
    for index, name in enumerate(linked):
        (path.parent / name).rename(tmp_path / "blobs" / str(index))
        (path.parent / name).symlink_to(f"../../../blobs/{index}")
    assert_is_the_cnn(path)


def test_a_link_to_a_model_finds_the_data_beside_the_model(tmp_path):
    (tmp_path / "latest.onnx").symlink_to(save_external(tmp_path / "v2"))
    assert_is_the_cnn(tmp_path / "latest.onnx")


def test_a_protobuf_without_its_external_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="Pass the model's path"):
        load_model(onnx.load(save_external(tmp_path), load_external_data=False))
