"""The forms in which attention and residuals run fastest in onnxruntime."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantize_cli.audit.rules import violations
from tests.harness import optimized_op_types, outputs_of, run, sqnr_db
from tests.models.networks import net
from tests.prune.encoders import EXPORTS, feed_for

WIDTH, TOKENS = 128, 96
FREE = ("batch", "tokens", WIDTH)


def block(shape=FREE, split=(0, 0, 4, 32)):
    """Attention with four heads, a residual sum and a LayerNorm."""
    n = net()
    x = n.input("x", shape)
    query, key, value = (
        n.op("Transpose", n.op("Reshape", n.dense(x, WIDTH, WIDTH), split), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    weights = n.op("Softmax", n.op("Div", n.op("MatMul", query, key), 12.0))
    mixed = n.op("Transpose", n.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    total = n.op("Add", x, n.dense(n.op("Reshape", mixed, n.op("Shape", x)), WIDTH, WIDTH))
    y = n.op("LayerNormalization", total, 1 + n.bias(WIDTH), n.bias(WIDTH))
    return n.done(y, shape, lambda _: {x: n.noise(2, TOKENS, WIDTH)})


def per_token(case, folder):
    names = [node.name for node in case[0].graph.node if node.op_type == "MatMul"][:3]
    (folder / "o.toml").write_text("[precision]\n" + "".join(f'{n} = "per-token"\n' for n in names))
    return {"overrides": folder / "o.toml"}


@pytest.mark.parametrize(
    "form", [lambda *_: {}, lambda *_: {"mode": "dynamic"}, lambda *_: {"method": "kl"}, per_token]
)
def test_heads_are_split_without_a_copy_each_and_no_output_changes(form, tmp_path, monkeypatch):
    case = block()
    done = run(case, effort="fast", **form(case, tmp_path))
    assert Counter(optimized_op_types(done.model, tmp_path))["Transpose"] == 2
    assert all(layer.integer_kernel for layer in done.result.layers)
    monkeypatch.setattr("quantize_cli.emit.put_tokens_first", lambda *_: None)
    plain = run(case, effort="fast", **form(case, tmp_path)).model
    assert Counter(optimized_op_types(plain, tmp_path))["Transpose"] == 4
    rng = np.random.default_rng(0)
    for size in (1, 1), (1, 7), (5, 3), (4, 4):
        feed = {"x": rng.standard_normal((*size, WIDTH), np.float32)}
        assert sqnr_db(*(outputs_of(model, [feed]) for model in (plain, done.model))) > 60


@pytest.mark.parametrize(
    ("split", "copies"),
    [((2, TOKENS, -1, 32), 2), ((2, -1, 4, 32), 2), ((8, -1, 4, 32), 4), ((2, -1, 2, 32), 4)],
)
def test_only_a_reshape_that_keeps_batch_and_tokens_is_turned(split, copies, tmp_path):
    done = run(block((2, TOKENS, WIDTH), split), effort="fast")
    assert Counter(optimized_op_types(done.model, tmp_path))["Transpose"] == copies
    assert done.sqnr_db() > 25


def test_another_runtime_gets_the_model_s_own_layout():
    assert run(block(), effort="fast", target="openvino").op_types.count("Transpose") == 4


@pytest.mark.parametrize("shape", [FREE, (2, TOKENS, WIDTH)])
def test_plain_qdq_stays_plain_when_it_is_turned(shape):
    done = run(block(shape), effort="fast", method="kl")
    made_by = {y: node.op_type for node in done.model.graph.node for y in node.output}
    names = {layer.name for layer in done.result.layers}
    for node in done.model.graph.node:
        if node.name in names:
            assert [made_by[x] for x in node.input] == ["DequantizeLinear"] * 2
        elif node.op_type == "DequantizeLinear":
            assert made_by.get(node.input[0]) in ("QuantizeLinear", None)
    assert all(layer.integer_kernel for layer in done.result.layers)
    assert not violations(ir.from_proto(done.model), "cpu")


def test_the_keys_bias_takes_no_node_and_no_output_changes(monkeypatch):
    case = block()
    done = run(case, effort="fast", method="kl")
    monkeypatch.setattr("quantize_cli.emit.key_biases", lambda *_: [])
    whole = run(case, effort="fast", method="kl")
    assert done.op_types.count("Add") == whole.op_types.count("Add") - 1
    assert sqnr_db(*(outputs_of(x.model, case[1][:4]) for x in (whole, done))) > 60


@pytest.mark.parametrize(
    "name", ["bert-dynamo-eager-18", "bert-script-sdpa-17", "vit-script-eager-14"]
)
def test_exported_encoders_lose_copies_and_no_accuracy(name, tmp_path):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    feeds = [feed_for(ir.from_proto(model), lengths=(n, 5)) for n in range(6, 14)]
    done = run((model, feeds), mode="dynamic", effort="fast")
    before, after = (Counter(optimized_op_types(m, tmp_path)) for m in (model, done.model))
    assert after["Transpose"] <= before["Transpose"] - 4
    assert done.sqnr_db() > 30


def test_a_residual_is_kept_out_of_the_slow_fused_norm(tmp_path):
    done = run(block((2, TOKENS, WIDTH)), effort="fast")
    assert "SkipLayerNormalization" in optimized_op_types(done.source, tmp_path)
    assert "LayerNormalization" in optimized_op_types(done.model, tmp_path)
