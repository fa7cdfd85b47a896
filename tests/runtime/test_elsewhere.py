"""Each target's files on its real runtime, against the figure that the tool printed."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from benchmarks import elsewhere
from benchmarks.elsewhere import RUNTIMES
from quantize_cli.errors import InputError
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.targets import TARGETS
from quantize_cli.runtime.session import Machine, Session
from tests.graph.layers import HALF_LAYERS, WIDE_LAYERS, half_layers, wide_layer
from tests.harness import outputs_of, run, sqnr_db
from tests.models.networks import (
    between_convs,
    language_model,
    net,
    one_fragile_layer,
    residual_cnn,
)
from tests.rescale.test_through_gates import uneven

HALVES = [{"activations": "float16"} | x for x in ({}, {"weights": "int8"}, {"weights": "int4"})]
FORMATS = [
    (target, options)
    for target in RUNTIMES
    for options in (
        *(dict([PRECISIONS[name].option]) for name in TARGETS[target].formats),
        *HALVES * ("float16" in TARGETS[target].formats),
    )
]


def needs(target):
    if not RUNTIMES[target].is_installed:
        pytest.skip(f"The {target} runtime is not installed. .ci/runtimes installs it.")


def there(target, case, folder, runtime=None, **options):
    """The SQNR on the runtime and as printed, both over the samples that the tool checked."""
    needs(runtime := runtime or target)
    checked = case[1][-4:]
    done = run((case[0], case[1][:-4]), target=target, eval_data=checked, **options)
    onnx.save(done.model, folder / "m.onnx")
    found = RUNTIMES[runtime].run(folder / "m.onnx", checked)
    exact = outputs_of(done.source, checked)
    measured = sqnr_db(*([y[0] for y in answers] for answers in (exact, found)))
    return measured, done.result.outputs[0].pooled_sqnr_db


@pytest.mark.parametrize(("target", "options"), FORMATS, ids=str)
def test_each_format_of_a_transformer_is_as_good_there_as_printed(target, options, tmp_path):
    measured, printed = there(target, language_model(), tmp_path, **options)
    assert measured > printed - (3 if target == "qnn" else 1) > 5
    if (target, options) == ("arm", HALVES[0]):
        assert printed + 1 > measured > 45


@pytest.mark.parametrize("target", RUNTIMES)
def test_a_convolutional_network_is_as_good_there_as_printed(target, tmp_path):
    measured, printed = there(target, residual_cnn(), tmp_path)
    assert measured > printed - (3 if target == "qnn" else 1) > 17


@pytest.mark.parametrize("options", [{"activations": "float8"}, {"weights": "float8"}])
def test_float8_is_what_onnxs_reference_computes(options, tmp_path):
    measured, printed = there("tensorrt", residual_cnn(), tmp_path, **options)
    assert measured == pytest.approx(printed, abs=0.3)
    assert printed > 20
    weights = onnx.load(tmp_path / "m.onnx").graph.initializer
    assert sum(x.data_type == onnx.TensorProto.FLOAT8E4M3FN for x in weights if x.dims[3:]) == 5


def test_float8_keeps_a_clip_and_a_relu_in_onnxruntime():
    for middle in (lambda n, x: n.relu(x), lambda n, x: n.op("Clip", x, 0.0, 6.0)):
        done = run(between_convs(middle), target="tensorrt", activations="float8", effort="fast")
        assert done.precisions == ["float8"] * 2
        assert done.result.sqnr_db > 22


@pytest.mark.parametrize("width", [96, 100, 33])
@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
def test_int4_with_a_partial_block_loads(target, width, tmp_path):
    n = net()
    case = n.done(n.dense(n.input("x", (1, 8, width)), width, 64), (1, 8, 64))
    measured, printed = there(target, case, tmp_path, weights="int4", min_sqnr=1)
    assert measured == pytest.approx(printed, abs=1)
    assert 15 < printed < 30


def test_arm_runs_every_convolution_on_signed_integers(tmp_path):
    needs("arm")
    done = run(residual_cnn(), target="arm", effort="fast")
    onnx.save(done.model, tmp_path / "m.onnx")
    elsewhere.arm(tmp_path / "m.onnx", done.samples[:1], tmp_path / "kernels.onnx")
    graph = onnx.load(tmp_path / "kernels.onnx").graph
    kernels = [node for node in graph.node if "Conv" in node.op_type]
    types = {x.name: x.data_type for x in graph.initializer}
    assert len(kernels) == done.op_types.count("Conv")
    assert {(x.op_type, types[x.input[2]]) for x in kernels} == {
        ("QLinearConv", onnx.TensorProto.INT8)
    }


def linear_resize(n, x):
    larger = n.op("Resize", x, "", np.array([1, 1, 2, 2], np.float32), mode="linear")
    return n.op("MaxPool", larger, kernel_shape=[2, 2], strides=[2, 2])


def instance_norm(n, x):
    return n.op("InstanceNormalization", x, *np.linspace([0.5, -1], [2, 1], 32, dtype="f").T.copy())


def bare_layer_norm(n, x):
    return n.op("LayerNormalization", x, np.linspace(0.01, 3, 8, dtype="f"))


def spelled_out_norm(n, x):
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes=[-1]))
    variance = n.op("ReduceMean", n.op("Pow", centred, 2.0), axes=[3])
    return n.op("Div", centred, n.op("Sqrt", n.op("Add", variance, 0.01)))


def gelu_halved_first(n, x):
    curve = n.op("Add", 1.0, n.op("Erf", n.op("Mul", x, 0.5**0.5)))
    return n.op("Mul", n.op("Mul", x, 0.5), curve)


def gelu_halved_between(n, x):
    curve = n.op("Add", n.op("Erf", n.op("Div", x, 2**0.5)), 1.0)
    return n.op("Mul", x, n.op("Mul", 0.5, curve))


def attention(n, x):
    scores = n.op("Div", n.op("MatMul", x, n.op("Transpose", x, perm=[0, 1, 3, 2])), 32**0.5)
    masked = n.op("Add", scores, n.op("ReduceMean", x, axes=[2]))
    return n.op("MatMul", n.op("Softmax", masked, axis=-1), x)


@pytest.mark.parametrize("middle", [bare_layer_norm, spelled_out_norm])
def test_qnn_gets_a_norm_as_one_node_with_its_gain_apart(middle, tmp_path):
    measured, printed = there("qnn", between_convs(middle), tmp_path)
    assert measured > printed - 3 > 17
    kinds = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert (kinds.count("LayerNormalization"), kinds.count("Sqrt")) == (1, 0)


@pytest.mark.parametrize(
    "middle", [linear_resize, instance_norm, attention, gelu_halved_first, gelu_halved_between]
)
def test_qnn_takes_the_operators_that_have_rules_of_their_own(middle, tmp_path):
    measured, printed = there("qnn", between_convs(middle), tmp_path)
    assert measured > printed - 3 > 17


@pytest.mark.parametrize("target", RUNTIMES)
@pytest.mark.parametrize("activation", ["silu", "hard-swish"])
def test_channels_equalized_through_a_gate_are_as_good_there(target, activation, tmp_path):
    measured, printed = there(target, uneven(activation), tmp_path)
    assert measured > printed - (3 if target == "qnn" else 1) > 20


def test_the_qnn_provider_gives_the_simulators_own_figure(tmp_path):
    measured, printed = there("qnn", residual_cnn(), tmp_path, provider="qnn")
    assert measured == pytest.approx(printed, abs=0.01)
    with pytest.raises(InputError, match="only files for --target qnn"):
        run(residual_cnn(), provider="qnn")


@pytest.mark.parametrize("width", [64, 100])
def test_the_check_rounds_a_weight_only_layers_input_where_openvino_does(width, tmp_path):
    n = net()
    x = n.input("x", (1, 8, width))
    spikes = np.where(np.arange(width) % 32 == 0, 30, 1).astype(np.float32)
    y = n.op("MatMul", x, n.weight(width, 64, axis=1) / spikes[:, None])
    case = n.done(y, (1, 8, 64), lambda _: {x: spikes * n.noise(1, 8, width)})
    measured, printed = there("openvino", case, tmp_path, mode="weights", effort="fast")
    assert measured == pytest.approx(printed, abs=0.5)


@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_a_16_bit_layer_gives_the_simulators_codes(name, tmp_path):
    needs("qnn")
    model, feed = wide_layer(name)
    onnx.save(model, tmp_path / "m.onnx")
    ((found,),) = elsewhere.qnn(tmp_path / "m.onnx", [feed])
    imitated = Session(ir.from_proto(model), Machine(), "htp").run(feed)["y"]
    assert np.abs(found.astype(int) - imitated).mean() < 0.5


@pytest.mark.parametrize("case", [residual_cnn, language_model, one_fragile_layer])
def test_16_bits_on_qnn_are_as_good_as_printed_and_no_better(case, tmp_path):
    measured, printed = there("qnn", case(), tmp_path, activations="int16", effort="fast")
    assert measured == pytest.approx(printed, abs=0.5)


def test_each_float16_layer_has_an_error_of_arms_size(tmp_path):
    needs("arm")
    (model, feed), (wide, wide_feed) = half_layers(), half_layers(np.float32)
    onnx.save(model, tmp_path / "m.onnx")
    (found,), (exact,) = elsewhere.arm(tmp_path / "m.onnx", [feed]), outputs_of(wide, [wide_feed])
    imitated = Session(ir.from_proto(model), Machine(), "half-sums").run(feed)
    for name, y, real in zip(HALF_LAYERS, exact, found, strict=True):
        assert sqnr_db(y, imitated[name]) == pytest.approx(sqnr_db(y, real), abs=1), name


def old_dense_layers():
    """In opset 13 the runtime widens the second and third, which lie between Adds."""
    n = net()
    x = n.dense(n.dense(n.dense(n.input("x", (1, "tokens", 16)), 16, 512), 512, 512), 512, 16)
    y = n.dense(n.relu(x), 16, 64)
    return n.done(y, (1, "tokens", 64), lambda _: {"x": n.noise(1, 12, 16)}, opset=13)


@pytest.mark.parametrize(("target", "case"), [("cpu", residual_cnn), ("arm", old_dense_layers)])
def test_float16_on_arm_is_as_good_as_printed_and_no_better(target, case, tmp_path):
    measured, printed = there(target, case(), tmp_path, "arm", activations="float16")
    assert measured == pytest.approx(printed, abs=2)
