import numpy as np
import onnx
import pytest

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
    shape = (1, 24, 128)
    y = n.dense(gelu(n, n.input("x", shape)), 128, 128)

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


def test_a_weight_that_two_layers_share_is_stored_once():
    model = run(CASES["shared_weight_and_bias"]()).model
    assert [w.ndim for w in initializers(model, onnx.TensorProto.INT8)].count(4) == 1
