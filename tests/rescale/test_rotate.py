"""The rotation of the residual stream, and the other ways to fewer bytes."""

import numpy as np
import onnx
import pytest

import quantize_cli
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.save import staged
from quantize_cli.numerics.rotation import spread_out
from quantize_cli.plan.layers import find_layers
from quantize_cli.rescale.rotate import with_rotated_streams
from quantize_cli.stages.load import load_model
from tests.harness import sqnr_db
from tests.models import folders
from tests.models.folders import INT, WIDTH, WORDS

ROWS = np.random.default_rng(0).integers(10, WORDS, (4, 30))
EXPERTS = 4


@pytest.mark.parametrize("width", [7, 96, 576, 896])
def test_the_rotation_keeps_lengths_and_spreads_one_channel_over_all(width):
    matrix = spread_out(np.eye(width, dtype=np.float32))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-5)
    assert np.abs(matrix).max() <= 2.001 / np.sqrt(width)
    np.testing.assert_allclose(spread_out(np.eye(width, dtype=np.float32), 0), matrix.T, atol=1e-6)


@pytest.mark.parametrize("layout", [folders.causal, folders.genai])
def test_a_rotated_model_gives_the_same_logits_and_cache_with_one_more_layer(layout, tmp_path):
    source = layout(tmp_path / "lm") / "model.onnx"
    plain = prepare(load_model(source).model)
    rotated, count = with_rotated_streams(plain)
    assert count == len(find_layers(plain)) == len(find_layers(rotated)) - 1
    with staged(rotated, tmp_path / "rotated.onnx") as file:
        file.commit()
    outputs = []
    for loaded in map(folders.session, (source, tmp_path / "rotated.onnx")):
        known = {
            "input_ids": ROWS,
            "attention_mask": np.ones_like(ROWS),
            "position_ids": ROWS.argsort(),
        }
        empty = np.zeros((4, folders.KV_HEADS, 0, folders.SIZE), np.float32)
        outputs.append(
            loaded.run(None, {x.name: known.get(x.name, empty) for x in loaded.get_inputs()})
        )
    assert all(sqnr_db(*pair) > 90 for pair in zip(*outputs, strict=True))


def test_a_stream_that_something_else_reads_in_every_layer_is_left_alone(tmp_path):
    model = prepare(load_model(folders.causal(tmp_path / "lm", adapter=True)).model)
    assert with_rotated_streams(model)[1] == 0


def test_a_tied_table_is_stored_once_in_4_bits_and_saved_choices_replay_it(tmp_path):
    source = folders.causal(tmp_path / "lm")
    folders.sentences(texts := tmp_path / "texts.txt")
    first = quantize_cli.quantize(source, texts, weights="int4", min_agreement=1)
    weights = onnx.load(tmp_path / "lm.int4/model.onnx").graph.initializer
    assert [list(x.dims) for x in weights if np.prod(x.dims) > 20_000] == [[WORDS, 2, 32]]
    again = quantize_cli.quantize(
        source, texts, weights="int4", min_agreement=1, choices=first.choices
    )
    assert (again.sqnr_db, again.choices["rotated"]) == (first.sqnr_db, True)


def test_a_size_is_spent_on_the_least_divergence(tmp_path):
    source = folders.causal(tmp_path / "lm")
    folders.sentences(texts := tmp_path / "texts.txt")
    limits = 200_000, 260_000
    found = [quantize_cli.quantize(source, texts, weights="int4", max_size=x) for x in limits]
    for limit, result in zip(limits, found, strict=True):
        assert 0.88 * limit < result.size.quantized_bytes <= limit
    divergences = [x.agreement.figures["KL divergence"] for x in found]
    assert divergences == sorted(divergences, reverse=True)


def batched(g, x):
    rows = g.op("Reshape", x, [-1, WIDTH])
    inner = g.op("Relu", g.op("MatMul", rows, g.weight("up", EXPERTS, WIDTH, 192, gain=0.2)))
    each = g.op("MatMul", inner, g.weight("down", EXPERTS, 192, WIDTH, gain=0.2))
    return g.op("Reshape", g.op("ReduceMean", each, axes=[0]), g.op("Shape", x))


def gathered(g, x):
    chosen = g.op(
        "Gather",
        g.weight("up", EXPERTS, WIDTH, WIDTH, gain=0.2),
        g.op("Mod", "input_ids", np.int64(EXPERTS)),
    )
    return g.op("Squeeze", g.op("MatMul", chosen, g.op("Unsqueeze", x, [3])), [3])


def fused(g, x):
    routes = g.op("Reshape", g.dense(x, "router", columns=EXPERTS), [-1, EXPERTS])
    up, down = (
        g.weight("up", EXPERTS, 192, WIDTH, gain=0.4),
        g.weight("down", EXPERTS, WIDTH, 96, gain=0.2),
    )
    how = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": EXPERTS, "activation_alpha": 1.0}
    return g.op(
        "MoE", x, routes, up, g.weight("bias", EXPERTS, 192), down, domain="com.microsoft", **how
    )


@pytest.mark.parametrize("experts", [batched, gathered, fused])
@pytest.mark.parametrize(("weights", "least_db", "ratio"), [("int4", 12, 6.3), ("int8", 28, 3.5)])
def test_experts_and_an_untied_table_take_the_bits_that_were_asked_for(
    experts, weights, least_db, ratio, tmp_path
):
    g = folders.Graph()
    x = g.embed(g.input("input_ids", INT, "batch", "tokens"))
    g.output(g.op("Identity", experts(g, x), out="y"), "batch", "tokens", WIDTH)
    g.save(source := tmp_path / "moe.onnx")
    rows = np.random.default_rng(1).integers(WORDS, size=(40, 1, 30))
    result = quantize_cli.quantize(source, list(rows), weights=weights, form="ort", min_sqnr=5)
    assert result.size.ratio > ratio
    exact, found = (
        folders.session(x).run(None, {"input_ids": ROWS})[0] for x in (source, result.output)
    )
    assert sqnr_db(exact, found) > least_db
    assert ("QMoE" in {x.op_type for x in onnx.load(result.output).graph.node}) == (
        experts is fused
    )


def test_a_head_that_is_only_like_the_table_does_not_stand_in_for_it(tmp_path):
    g = folders.Graph()
    x = g.embed(g.input("input_ids", INT, "batch", "tokens"))
    head = g.weights["table"].T + g.weights[g.weight("drift", WIDTH, WORDS, gain=0.4)]
    g.output(g.op("MatMul", x, head, out="y"), "batch", "tokens", WORDS)
    g.save(tmp_path / "untied.onnx")
    result = quantize_cli.quantize(tmp_path / "untied.onnx", weights="int4", form="ort")
    assert not result.refinements.get("tied table")


def test_a_stack_of_experts_that_is_excluded_by_name_stays_in_float(tmp_path):
    g = folders.Graph()
    g.output(
        g.op("Identity", batched(g, g.input("x", folders.FLOAT, 1, 8, WIDTH)), out="y"), 1, 8, WIDTH
    )
    g.save(tmp_path / "moe.onnx")
    first, second = (node.name for node in g.nodes if node.op_type == "MatMul")
    result = quantize_cli.quantize(tmp_path / "moe.onnx", weights="int4", exclude=first)
    experts = {f"{second}/expert_{n}": "int4" for n in range(EXPERTS)}
    assert {x.name: x.precision for x in result.layers} == {first: "float"} | experts
