"""Attention in integers: fused with its projections, or with integer scores for long inputs."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantize_cli import InputError
from quantize_cli.audit.rules import violations
from quantize_cli.emit.ort_cpu.integer_attention import score_in_integers
from quantize_cli.graph.prepare import prepare
from quantize_cli.plan.attention import find_attentions
from tests.harness import optimized_op_types, outputs_of, run, sqnr_db
from tests.models.networks import net
from tests.prune.encoders import EXPORTS, feed_for

WIDTH, HEADS, LONG = 64, 2, 720
FREE = ("batch", "tokens", WIDTH)
LOWEST = float(np.finfo(np.float32).min)


def hiding(n, mask):
    return n.op("Mul", n.op("Sub", 1.0, mask), LOWEST)


def leaning(n, mask):
    """A real bias, which makes some keys count for less."""
    return n.op("Mul", mask, 2.0)


def attention(tokens, bias=hiding, cached=False, opset=17):
    n = net()
    x, mask = n.input("x", FREE), n.input("shown", ("batch", 1, 1, "tokens"))
    query, key, value = (
        n.op("Transpose", n.op("Reshape", n.dense(x, WIDTH, WIDTH), (0, 0, HEADS, 32)), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    if cached:
        key = n.op("Concat", n.input("past", ("batch", HEADS, 32, "before")), key, axis=3)
    scores = n.op("Add", n.op("Div", n.op("MatMul", query, key), 4.0), bias(n, mask))
    mixed = n.op("Transpose", n.op("MatMul", n.op("Softmax", scores), value), perm=[0, 2, 1, 3])
    y = n.op("Reshape", mixed, (0, 0, WIDTH))
    if tokens == LONG:  # As in a real model, other layers make most of the noise.
        y = n.dense(n.op("Add", x, n.op("Mul", y, 0.25)), WIDTH, WIDTH)
    past = {"past": np.zeros((1, HEADS, 32, 0), "f")} if cached else {}
    model, samples = n.done(y, FREE, lambda _: feed(n.rng, 1, tokens) | past, opset=opset)
    return model, samples[:16]


def feed(rng, batch, tokens):
    shown = (rng.random((batch, 1, 1, tokens)) < 0.7).astype("f")
    shown[..., 0] = 1
    return {"x": rng.standard_normal((batch, tokens, WIDTH), "f"), "shown": shown}


def closeness(one, other, batch, tokens):
    feeds = [feed(np.random.default_rng(0), batch, tokens)]
    return sqnr_db(*(outputs_of(model, feeds) for model in (one, other)))


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("bias", [hiding, leaning])
def test_integer_scores_are_right_at_any_size(opset, bias):
    source, _ = attention(9, bias, opset=opset)
    model = prepare(ir.from_proto(source))
    score_in_integers(model, find_attentions(model))
    ir.external_data.load_to_model(model)
    written = ir.to_proto(model)
    onnx.checker.check_model(written, full_check=True)
    assert [node.op_type for node in written.graph.node].count("MatMulInteger") == HEADS
    for size in (1, LONG), (3, 40), (2, 1):
        assert closeness(source, written, *size) > 28


def test_a_long_attention_gets_integer_scores(tmp_path):
    done = run(attention(LONG))
    assert Counter(optimized_op_types(done.model, tmp_path))["MatMulInteger"] == HEADS
    assert {node.domain for node in done.model.graph.node} == {""}
    assert not violations(ir.from_proto(done.model), "cpu")
    assert any("integer product" in note for note in done.result.notes)
    assert done.sqnr_db() > 26
    quiet, loud = (feed(np.random.default_rng(seed), 1, LONG) for seed in (1, 2))
    loud["x"] *= 3
    batch = {name: np.concatenate([x, loud[name]]) for name, x in quiet.items()}
    hidden = {"x": np.where(quiet["shown"][0, 0, ..., None] > 0, quiet["x"], loud["x"])}
    (alone,), (together,), (padded,) = outputs_of(done.model, [quiet, batch, quiet | hidden])
    shown = quiet["shown"].ravel() > 0
    assert sqnr_db(alone, together[:1]) > 80
    assert sqnr_db(alone[:, shown], padded[:, shown]) > 80


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (attention(100), {}),
        (attention(LONG, cached=True), {}),
        (attention(LONG), {"form": "qdq"}),
        (attention(LONG), {"exclude_op": ["Softmax"]}),
    ],
    ids=["short", "cached", "plain", "excluded"],
)
def test_other_attentions_keep_float_scores(case, options):
    assert run(case, **options).op_types.count("Softmax") == 1


def test_integer_scores_that_cost_accuracy_are_not_taken(monkeypatch):
    monkeypatch.setattr("quantize_cli.emit.ort_cpu.integer_attention.PAIR_LIMIT", 2)
    assert run(attention(LONG)).op_types.count("Softmax") == 1


def test_integer_scores_are_saved_and_replayed(monkeypatch):
    first = run(attention(LONG))
    choices = first.result.choices
    assert len(choices["integer_attention"]) == 1
    monkeypatch.setattr(
        "quantize_cli.stages.search.allocated", lambda *_: pytest.fail("It searched.")
    )
    assert run(attention(LONG), choices=choices).model == first.model
    with pytest.raises(InputError, match="'gone' is not in this model"):
        run(attention(LONG), choices=choices | {"integer_attention": ["gone"]})


@pytest.mark.parametrize("tokens", [2, 300])
def test_the_fused_operator_gives_the_answers_of_the_separate_layers(tokens):
    fused, apart = (run(attention(tokens), form=x, effort="fast") for x in ("ort", "standard"))
    assert fused.kernels[:3] == ["QAttention"] * 3
    assert all(layer.integer_kernel for layer in fused.result.layers)
    assert "Softmax" not in fused.op_types
    assert any("QAttention" in note for note in fused.result.notes)
    assert not violations(ir.from_proto(fused.model), "cpu")
    for size in (1, 300), (3, 9), (2, 1):
        assert closeness(apart.model, fused.model, *size) > 45


@pytest.mark.parametrize("options", [{"bias": leaning}, {"cached": True}])
def test_a_bias_or_a_cache_keeps_attention_apart(options):
    assert "QAttention" not in run(attention(20, **options), form="ort", effort="fast").op_types


@pytest.mark.parametrize(
    "name",
    [
        "bert-dynamo-eager-18",
        "bert-script-sdpa-17",
        "meanbert-script-sdpa-17",
        "vit-script-eager-14",
    ],
)
def test_exported_encoders_are_fused_and_lose_nothing(name):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    case = model, [feed_for(ir.from_proto(model), lengths=(n, 5)) for n in range(6, 14)]
    fused, apart = (run(case, form=form, effort="fast") for form in ("ort", "standard"))
    assert fused.op_types.count("QAttention") >= 2
    assert fused.sqnr_db() > apart.sqnr_db() - 1
