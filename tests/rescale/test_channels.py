from dataclasses import replace

import numpy as np
import onnx
import pytest

from quantize_cli.graph.prepare import prepare
from quantize_cli.plan.layers import find_layers
from quantize_cli.rescale.profile import enough_of
from quantize_cli.stages.load import load_model
from tests.harness import initializers, run
from tests.models.networks import gelu, language_model, net, norm
from tests.models.traps import CASES, IMAGE, TOKENS

SPREAD = np.geomspace(0.01, 1, 32).astype(np.float32)


def gain_db(case, **options):
    refined, plain = run(case, **options), run(case, effort="fast", **options)
    assert not any(layer.raised for layer in refined.result.layers)
    return refined, refined.sqnr_db() - plain.sqnr_db()


def test_equalization_rescues_a_depthwise_network_with_no_extra_node():
    done, gain = gain_db(CASES["depthwise_spread"](), method="kl")
    assert gain > 15
    assert "Mul" not in done.op_types


@pytest.mark.parametrize("activation", ["Relu", "Clip"])
def test_equalization_reaches_through_a_residual_sum_and_relu6(activation):
    n = net()
    x = n.input("x", IMAGE)
    terms = [n.op("Conv", x, n.weight(32, 32, 1, 1) * SPREAD[:, None, None, None]) for _ in "ab"]
    h = n.op(activation, n.op("Add", *terms), *((0.0, 6.0) if activation == "Clip" else ()))
    y = n.op("Conv", h, n.weight(32, 32, 1, 1) / SPREAD[:, None, None])
    assert gain_db(n.done(y, IMAGE))[1] > 8


@pytest.mark.parametrize("also_a_residual", [False, True])
def test_smoothing_is_folded_into_a_layer_norm_where_that_is_exact(also_a_residual):
    n = net()
    h = norm(n, n.input("x", TOKENS), 32, 100 * SPREAD)
    y = n.op("MatMul", h, n.weight(32, 32, axis=1) / SPREAD[:, None])
    done, gain = gain_db(n.done(n.op("Add", y, h) if also_a_residual else y, TOKENS))
    assert gain > 10
    assert ("Mul" in done.op_types) == also_a_residual


def outlier_tokens():
    n = net()
    shape = (1, 24, 256)
    y = n.dense(gelu(n, n.input("x", shape)), 256, 256)

    def feed(_):
        x = n.noise(*shape)
        x[:, 0] = 300 * np.abs(x[:, 0])
        return {"x": x}

    return n.done(y, shape, feed)


def test_outlier_tokens_get_per_token_scales_in_an_integer_kernel():
    done = run(outlier_tokens())
    assert (done.precisions, done.kernels) == (["per-token"], ["MatMulIntegerToFloat"])
    assert done.sqnr_db(focus=np.s_[:, 1:]) > 30


def test_naming_a_method_gives_per_token_scales_too_in_plain_qdq():
    done = run(outlier_tokens(), method="kl", min_sqnr=-10)
    (layer,) = done.result.layers
    assert (layer.precision, layer.raised) == ("per-token", False)
    assert {"QuantizeLinear", "DequantizeLinear", "MatMul"} <= set(done.op_types)
    assert done.result.sqnr_db > run(outlier_tokens()).result.sqnr_db - 1


def test_padding_does_not_reach_a_range():
    n = net()
    x, mask = n.input("x", TOKENS), n.input("attention_mask", (1, 12), np.int64)
    real = np.arange(12)[None] < 8

    def feed(_):
        return {x: np.where(real[..., None], n.noise(*TOKENS), 500), mask: real.astype(np.int64)}

    done = run(n.done(n.dense(x), TOKENS, feed), effort="fast")
    assert done.result.tensors[0].maximum < 10
    assert done.result.sqnr_db > 30


@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_table_is_stored_once(tied):
    done = run(language_model(tied=tied))
    large = [w for w in initializers(done.model, onnx.TensorProto.INT8) if w.size == 1024 * 128]
    assert len(large) == (1 if tied else 2)
    assert done.sqnr_db() > 28


def test_smoothing_does_not_untie_a_table():
    n = net()
    ids, table = n.input("ids", (1, 64), np.int64), n.noise(1024, 64)
    gain = np.where(np.arange(64) < 1, 1000, 1).astype("f")
    h = n.op("LayerNormalization", n.op("Gather", table, ids), gain, n.bias(64))
    y = n.op("MatMul", h, np.ascontiguousarray(table.T))
    case = n.done(y, (1, 64, 1024), lambda _: {ids: n.rng.integers(1024, size=(1, 64))})
    assert run(case).result.refinements["tied table"] == 1


def test_a_weight_that_two_layers_share_is_stored_once():
    model = run(CASES["shared_weight_and_bias"]()).model
    assert [w.ndim for w in initializers(model, onnx.TensorProto.INT8)].count(4) == 1


def attention_with_loud_values(also_output=False, split=(0, 0, 4, 8)):
    n = net()
    x = n.input("x", TOKENS)
    values = n.op("Add", n.op("MatMul", x, n.weight(32, 32, axis=1) * SPREAD), 5 * SPREAD)
    q, k, v = (
        n.op("Transpose", n.op("Reshape", y, split), perm=perm)
        for y, perm in ((x, [0, 2, 1, 3]), (x, [0, 2, 3, 1]), (values, [0, 2, 1, 3]))
    )
    mixed = n.op("MatMul", n.op("Softmax", n.op("MatMul", q, k), axis=-1), v)
    merged = n.op("Reshape", n.op("Transpose", mixed, perm=[0, 2, 1, 3]), TOKENS)
    product = n.op("MatMul", merged, n.weight(32, 32, axis=1) / SPREAD[:, None])
    if also_output:
        n.output(values, TOKENS)
    return n.done(n.op("Add", product, n.bias(32)), TOKENS)


@pytest.mark.parametrize("also_output", [False, True])
def test_smoothing_reaches_through_attention_into_the_values(also_output):
    done, gain = gain_db(attention_with_loud_values(also_output), form="qdq")
    assert gain > 15
    assert bool({"Mul", "Sub"} & set(done.op_types)) == also_output


def test_an_attention_that_mixes_channels_is_not_reached_through():
    done = run(attention_with_loud_values(split=(0, -1, 2, 8)), form="qdq")
    assert not any("left out" in note for note in done.result.notes)


@pytest.mark.parametrize("branch_has_bias", [True, False])
def test_a_shift_after_a_norm_is_undone_in_the_bias_of_the_residual_branch(branch_has_bias):
    n = net()
    h = n.op("LayerNormalization", n.input("x", TOKENS), np.ones(32, "f"), 60 * n.noise(32))
    inner = n.op("Tanh", n.op("Mul", n.dense(h), 0.02))
    branch = n.dense(inner) if branch_has_bias else n.op("MatMul", inner, n.weight(32, 32, axis=1))
    done = run(n.done(n.op("Add", h, branch), TOKENS), form="qdq")
    first = done.result.tensors[0]
    assert (first.high - first.low < 20 and "Sub" not in done.op_types) == branch_has_bias
    assert not any("left out" in note for note in done.result.notes)


def test_a_channel_with_peaks_on_one_side_is_centred_on_its_range():
    n = net()
    shape, gain = (1, 64, 32), np.ones(32, "f")
    h = n.op("Add", n.op("Mul", n.input("x", shape), gain), n.bias(32))
    sides = np.resize(np.float32([1, -1]), 32)

    def feed(_):
        return {"x": sides * n.rng.random(shape, "f") ** 6}

    assert gain_db(n.done(n.dense(h), shape, feed), form="qdq")[1] > 3


def test_smoothing_with_no_data_does_not_count_on_a_corrected_bias():
    n, width = net(), 256
    ids, offset = n.input("ids", ("batch", "tokens"), np.int64), np.zeros(width, "f")
    offset[0] = 30
    x = n.op("Gather", n.noise(1024, width), ids)
    h = n.op("Abs", n.op("LayerNormalization", x, np.ones(width, "f"), offset))
    h, w = n.op("Mul", h, np.full(width, 0.5, "f")), n.weight(width, width, axis=1)
    y = n.op("Add", n.op("MatMul", h, w), -0.5 * offset @ w)
    shape = "batch", "tokens", width
    model, samples = n.done(y, shape, lambda _: {ids: n.rng.integers(1024, size=(1, 48))})
    assert replace(run((model, None), mode="dynamic"), samples=samples).sqnr_db() > 35.2


@pytest.mark.parametrize("tokens", [6, 12])
def test_a_wide_layer_that_saw_few_rows_is_not_fitted_to_their_extremes(tokens):
    n = net()
    shape, width = (1, tokens, 512), 512
    h = n.op("Add", n.op("Mul", n.input("x", shape), np.ones(width, "f")), n.bias(width))
    y = n.op("Add", n.op("MatMul", h, n.weight(width, 64, axis=1)), n.bias(64))
    sides = np.resize(np.float32([1, -1]), width)

    def feed(_):
        return {"x": sides * n.rng.exponential(size=shape).astype("f")}

    case, fresh = n.done(y, (1, tokens, 64), feed), list(map(feed, range(64)))
    refined, plain = (
        replace(run(case, eval_data=fresh, **options), samples=fresh).sqnr_db()
        for options in ({}, {"effort": "fast"})
    )
    assert refined > plain - 1


@pytest.mark.parametrize(
    ("tokens", "padding", "given", "taken"),
    [(64, 0, 100, 16), (8, 0, 100, 64), (8, 56, 100, 64), (8, 0, 64, 64), (8, 0, 63, 16)],
)
def test_short_texts_are_profiled_until_a_close_fit_has_its_rows(tokens, padding, given, taken):
    n = net()
    proto, _ = n.done(
        n.op("MatMul", n.input("x", (1, 256)), n.weight(256, 8, axis=1)), None, lambda _: {}
    )
    layers = find_layers(prepare(load_model(proto).model)).values()
    mask = np.array([[1] * tokens + [0] * padding])
    texts = [{"input_ids": 7 * mask, "attention_mask": mask}] * given
    assert len(enough_of(texts, 16, layers)) == taken
    assert len(enough_of([{"x": mask.astype("f")}] * given, 16, layers)) == 16
