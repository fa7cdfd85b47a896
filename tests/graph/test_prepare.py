import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import TensorProto, helper

from quantize_cli.graph.edit import all_values, values_by_name
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.save import staged
from quantize_cli.stages.load import load_model
from tests.graph.support import assert_same, net, only, op_counts, ops, prepared, run
from tests.models import more_traps, traps
from tests.models.more_traps import branch, more_outputs
from tests.models.random_graphs import random_case
from tests.models.traps import IMAGE, ROWS, TOKENS

CASES = traps.CASES | more_traps.CASES


def saved(model):
    with staged(model, None) as file:
        return onnx.load(file.path)


def assert_plain(model):
    nodes = list(model.graph.all_nodes())
    values = [v for v in all_values(model) if v.name or v.uses()]
    for names in [node.name for node in nodes], [value.name for value in values]:
        assert all(names)
        assert len(set(names)) == len(names)
    assert not model.functions
    assert "Constant" not in ops(model)
    assert not any(v.is_initializer() for graph in model.graphs() for v in graph.outputs)


@pytest.mark.parametrize("name", CASES)
def test_a_trap_is_valid_and_loads_as_it_is(name):
    proto, feeds = CASES[name]()
    onnx.checker.check_model(proto)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [output.name for output in proto.graph.output]
    expected = [dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds[2:6]]
    assert all(np.isfinite(y).all() and y.std() > 0 for out in expected for y in out.values())
    assert_same(run(load_model(proto).model, feeds[2:6]), expected)


@pytest.mark.parametrize("options", [{}, {"opset": 21}, {"rewrite": False}], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_trap_keeps_its_outputs(name, options):
    model = prepared(CASES[name](), **options)
    assert_plain(model)
    assert model.opset_imports[""] >= options.get("opset", 13)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_keeps_its_outputs(seed):
    assert_plain(prepared(random_case(seed), opset=(13, 21)[seed % 2]))


@pytest.mark.parametrize("name", CASES)
def test_the_source_is_left_alone_and_its_interface_is_kept(name):
    proto, _ = CASES[name]()
    proto.doc_string, proto.graph.doc_string, proto.producer_name = "model", "graph", "someone"
    helper.set_model_props(proto, {"labels": "a,b"})
    for value in (*proto.graph.input, *proto.graph.output):
        value.doc_string = f"about {value.name}"
        value.metadata_props.add(key="unit", value="m")
    source = load_model(proto).model
    before = ir.to_proto(source)
    result = saved(prepare(source, 21))
    assert ir.to_proto(source) == before
    constants = {tensor.name for tensor in proto.graph.initializer}
    assert list(result.graph.input) == [v for v in proto.graph.input if v.name not in constants]
    assert result.graph.output == proto.graph.output
    assert result.metadata_props[:-1] == list(proto.metadata_props)  # The last is its checksum.
    assert (result.doc_string, result.graph.doc_string) == ("model", "graph")
    assert result.producer_name == "someone"


def test_preparing_twice_gives_the_same_bytes():
    first, second = (saved(prepare(load_model(random_case(3)[0]).model)) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()


def test_unique_names_are_kept_and_the_rest_are_numbered():
    n = net()
    model, _ = n.done(n.relu(n.relu(n.relu(n.relu(n.input("x", ROWS))))), ROWS)
    for node, name in zip(model.graph.node, ["", "Relu_1", "same", "same"], strict=True):
        node.name = name
    result = prepare(load_model(model).model)
    assert [node.name for node in result.graph] == ["Relu_2", "Relu_1", "same", "same_1"]


def test_outputs_that_are_constants_or_copies_get_a_node_of_their_own():
    n = net()
    x, flag = n.input("x", ROWS), n.input("flag", (), bool)
    h = n.dense(x)
    y = branch(n, flag, lambda t: t.op("Neg", t.noise(*ROWS)), lambda e: e.op("Dropout", h))
    for output in h, n.op("Identity", h), n.op("Identity", x), n.op("Abs", n.noise(*ROWS)), h:
        n.output(output, ROWS)
    model = prepared(n.done(y, ROWS, lambda i: {x: n.noise(*ROWS), flag: np.array(i % 2 > 0)}))
    assert all(v.producer().graph is graph for graph in model.graphs() for v in graph.outputs)


def test_shapes_are_known_in_subgraphs_and_after_contrib_operators():
    for name in "scan_body", "loop_body", "contrib_op":
        layers = prepare(load_model(CASES[name]()[0]).model).graph.all_nodes()
        inputs = [node.inputs[0] for node in layers if node.op_type == "MatMul"]
        assert len(inputs) >= 2
        assert all(x.dtype == ir.DataType.FLOAT and x.shape[-1] == 32 for x in inputs)


def test_wrong_types_and_shapes_in_the_file_are_ignored():
    n = net()
    whole = n.op("Cast", n.input("x", ROWS), to=TensorProto.INT32)
    proto, _ = n.done(n.op("Cast", whole, to=TensorProto.FLOAT), ROWS)
    proto.graph.value_info.append(helper.make_tensor_value_info(whole, TensorProto.FLOAT, [7]))
    model = prepare(load_model(proto).model)
    assert ops(model) == ["Cast", "Cast"]
    assert values_by_name(model)[whole].shape == ROWS


@pytest.mark.parametrize("name", ["float16_opset17", "float16_transformer", "double_precision"])
def test_other_float_types_compute_in_float32(name):
    model = prepared(CASES[name](), rewrite=False)
    interface = {*model.graph.inputs, *model.graph.outputs}
    assert {v.dtype for v in all_values(model) if v not in interface} == {ir.DataType.FLOAT}


def test_a_stretch_of_double_arithmetic_keeps_its_precision():
    n = net()
    wide = n.op("Cast", n.input("x", ROWS), to=TensorProto.DOUBLE)
    wide = n.op("Sub", n.op("Add", wide, np.float64(1e9)), np.float64(1e9))
    model = prepared(n.done(n.dense(n.op("Cast", wide, to=TensorProto.FLOAT)), ROWS))
    assert only(model, "Sub").outputs[0].dtype == ir.DataType.DOUBLE


def test_a_function_may_return_its_argument_and_have_results_ignored():
    nodes = [helper.make_node("Split", ["a"], ["p", "q"], axis=1)]
    opsets = [helper.make_opsetid("", 16)]
    halves = helper.make_function("local", "Halves", ["a"], ["p", "a", "q"], nodes, opsets)
    n = net()
    n.op("Halves", n.input("x", ROWS), domain="local")
    half, same = more_outputs(n, 2)
    n.output(same, ROWS)
    proto, feeds = n.done(half, (4, 16), domains=["local"], functions=[halves])
    model = prepare(load_model(proto).model)
    assert_same(run(model, feeds[:1]), [{half: feeds[0]["x"][:, :16], same: feeds[0]["x"]}])
    assert list(model.opset_imports) == [""]


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (17, 8), (21, 10)])
def test_the_lowest_ir_version_is_declared_and_the_opset_never_lowered(opset, ir_version):
    n = net()
    model = prepared(n.done(n.conv(n.input("x", IMAGE)), IMAGE, opset=opset, ir=10))
    assert (model.opset_imports[""], model.ir_version) == (opset, ir_version)


def test_a_map_output_keeps_its_type():
    n = net()
    scores = n.op("Softmax", n.dense(n.input("x", ROWS), cout=2))
    n.op("ZipMap", scores, out="by_class", domain="ai.onnx.ml", classlabels_int64s=[3, 5])
    proto, feeds = n.done(scores, (4, 2), opset=11, domains=["ai.onnx.ml"])
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, score))
    proto.graph.output.append(helper.make_value_info("by_class", maps))
    model = prepare(load_model(proto).model)
    assert list(run(model, feeds[:1])[0]["by_class"][0]) == [3, 5]
    assert saved(model).graph.output == proto.graph.output


def test_the_patterns_of_layer_norm_and_gelu_are_left_whole():
    n = net()
    x = n.dense(n.input("x", TOKENS))
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes=[-1]))
    variance = n.op("ReduceMean", n.op("Pow", centred, 2.0), axes=[-1])
    x = n.op("Div", centred, n.op("Sqrt", n.op("Add", variance, 1e-5)))
    x = n.dense(n.op("Add", n.op("Mul", x, n.noise(32)), n.bias(32)))
    gate = n.op("Add", n.op("Erf", n.op("Div", x, 2**0.5)), 1.0)
    case = n.done(n.dense(n.op("Mul", n.op("Mul", x, gate), 0.5)), TOKENS, opset=11)
    assert op_counts(prepared(case)) == op_counts(load_model(case[0]).model)
