"""Each test breaks the written model in a way that single samples do not show."""

import numpy as np
import pytest

import quantize_cli
from quantize_cli import ToolError
from quantize_cli.graph.edit import Builder, is_op
from quantize_cli.search.quantizer import Quantizer
from tests.harness import outputs_of, run
from tests.models import folders
from tests.models.networks import language_model, net


@pytest.fixture
def sabotage(monkeypatch):
    def install(pick, change):
        finished = Quantizer.finished

        def broken(candidates, choices):
            candidate = finished(candidates, choices)
            build = Builder(candidate.model)
            node = next(node for node in candidate.model.graph if pick(node))
            build.after(node).intercept(node.outputs[0], lambda x: change(build, x))
            return candidate

        monkeypatch.setattr(Quantizer, "finished", broken)

    return install


def is_norm(node):
    return is_op(node, "LayerNormalization")


def one_row(build, x):
    return build.op("Reshape", x, np.array([1, 0, 128]))


def fixed_length(build, x):
    return build.op("Reshape", x, np.array([-1, 48, 128]))


def range_of_the_batch(build, x):
    return build.op("DequantizeLinear", *build.node("DynamicQuantizeLinear", x, outputs=3).outputs)


def infinite_when_long(build, x):
    excess = build.op("Sub", build.op("Gather", build.op("Shape", x), np.int64(1)), np.int64(48))
    growth = build.op("Exp", build.op("Mul", build.op("Cast", excess, to=1), np.float32(9)))
    return build.op("Mul", x, build.op("Max", growth, np.float32(1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (one_row, "fails on a batch, which the float model takes"),
        (fixed_length, "fails on a (longer|shorter) input"),
        (range_of_the_batch, "depends on the other samples"),
    ],
)
def test_a_result_that_does_less_than_its_source_is_not_written(sabotage, change, message):
    sabotage(is_norm, change)
    with pytest.raises(ToolError, match=message):
        run(language_model(), effort="fast")


def test_an_overflow_on_a_longer_input_is_found(sabotage):
    sabotage(lambda node: node.outputs[0].name == "logits", infinite_when_long)
    with pytest.raises(ToolError, match=r"on a longer input .* is not finite"):
        run(language_model(), effort="fast")


def test_a_mask_that_is_misread_is_found(sabotage):
    sabotage(lambda node: is_op(node, "Where"), lambda build, x: build.op("Neg", x))
    with pytest.raises(ToolError, match="on a batch with padding"):
        run(language_model(), effort="fast")


def test_a_cache_that_takes_only_single_tokens_is_found(sabotage, tmp_path):
    def one_token_or_no_past(build, x):
        past = next(y for y in x.graph.inputs if y.name.startswith("past"))
        cached = build.op("Min", build.op("Shape", past, start=2, end=3), np.array([1]))
        end = build.op("Sub", np.array([1000]), build.op("Mul", cached, np.array([999])))
        return build.op("Slice", x, np.array([0]), end, np.array([1]))

    sabotage(
        lambda node: node.op_type == "RotaryEmbedding" and is_query(node), one_token_or_no_past
    )
    folders.sentences(tmp_path / "texts.txt")
    with pytest.raises(ToolError, match="fails on a second turn"):
        quantize_cli.quantize(
            folders.causal(tmp_path / "lm"), tmp_path / "texts.txt", effort="fast"
        )
    assert not (tmp_path / "lm.int8").exists()


def is_query(node):
    return any(is_op(x, "Reshape") for x in node.outputs[0].consumers())


def summed_over_time():
    n = net()
    y = n.dense(n.op("ReduceSum", n.op("Abs", n.input("x", (1, "frames", 32))), (1,)))
    return n.done(y, (1, 1, 32), lambda _: {"x": n.noise(1, 400, 32)})


def test_a_layer_that_reads_a_sum_over_time_gets_no_fixed_range():
    done = run(summed_over_time())
    done.samples = [{"x": np.tile(done.samples[0]["x"], (1, 20, 1))}]
    assert done.precisions == ["per-token"] and done.sqnr_db() > 30


def test_ranges_that_hold_only_for_the_samples_length_pass_no_gate(monkeypatch):
    monkeypatch.setattr("quantize_cli.stages.plan.growing", lambda *_: ())
    (gate,) = run(summed_over_time(), min_sqnr=15, effort="fast").result.gates
    assert not gate.passed and "a longer input ('x' of 800" in gate.message


def test_dynamic_scales_are_found_for_each_token():
    done = run(language_model(), mode="dynamic")
    first, second = done.samples[:2]
    batch = {name: np.concatenate([x, second[name]]) for name, x in first.items()}
    (alone,), (together,) = outputs_of(done.model, [first, batch])
    np.testing.assert_array_equal(alone, together[:1])
