"""Models on which a verdict is easily untrue, each checked on the feeds that it meets in use."""

import math

import numpy as np
import onnx
import pytest

import quantize_cli
from quantize_cli.report.text import render_text
from tests.harness import initializers, outputs_of, run, sqnr_db
from tests.models import jobs
from tests.models.networks import net
from tests.models.random_graphs import random_case
from tests.models.traps import IMAGE
from tests.models.verdicts import CASES, fresh

SEEDS = pytest.mark.parametrize("seed", [11, 12])


def in_use(done, feeds, exact_source=False):
    """The first output of both models, for each feed."""
    before = outputs_of(done.source, feeds, optimize=not exact_source)
    return [y[0] for y in before], [y[0] for y in outputs_of(done.model, feeds)]


def pooled_db(exact, found):
    return sqnr_db(*(np.concatenate([y.ravel() for y in side]) for side in (exact, found)))


def best_overlaps(ours, theirs):
    low, high = (
        f(ours[:, None, s], theirs[:, s])
        for f, s in ((np.maximum, np.s_[:2]), (np.minimum, np.s_[2:]))
    )
    shared = (high - low).clip(0).prod(axis=2)
    a, b = ((x[:, 2:] - x[:, :2]).prod(axis=1) for x in (ours, theirs))
    return (shared / (a[:, None] + b - shared)).max(axis=1)


@SEEDS
@pytest.mark.parametrize("name", ["corner_matmul", "nms_rows"])
def test_a_detector_keeps_its_boxes_in_integers_and_raises_no_alarm(name, seed):
    done, feeds = run(CASES[name](seed)), fresh(name, seed)
    for (boxes, scores), found in zip(
        *(outputs_of(m, feeds) for m in (done.source, done.model)), strict=True
    ):
        confident = boxes.reshape(-1, 4)[scores.ravel() > 0.25]
        assert best_overlaps(confident, found[0].reshape(-1, 4)).min() >= 0.93
    assert sum(x.integer_kernel for x in done.result.layers if x.op_type == "Conv") >= 3
    assert "right" not in done.result.unmet


@SEEDS
@pytest.mark.parametrize(
    ("name", "smaller"), [("rope_angles", 3), ("qat_float_weights", 3), ("merged_decoder", 3.3)]
)
def test_a_hard_model_is_smaller_and_right_in_use(name, smaller, seed):
    done = run(CASES[name](seed))
    assert pooled_db(*in_use(done, fresh(name, seed), name.startswith("qat"))) >= 25
    assert done.result.size.ratio >= smaller
    assert "right" not in done.result.unmet


def test_trained_scales_are_kept():
    done = run(CASES["qat_float_weights"](11))
    before, after = (initializers(m, onnx.TensorProto.FLOAT) for m in (done.source, done.model))
    assert {x.tobytes() for x in before if x.ndim < 2} == {x.tobytes() for x in after}
    assert done.precisions == ["int8"] * 4


def test_a_branch_that_no_sample_takes_still_shares_its_weights():
    model, samples = CASES["merged_decoder"](11)
    assert run((model, samples[::2])).result.size.ratio >= 3.3


@pytest.mark.parametrize(
    "options",
    [
        {"activations": "int16"},
        {"weights": "int4"},
        {"mode": "dynamic"},
        {"mode": "weights"},
        {"form": "qdq"},
    ],
)
def test_branches_that_share_weights_load_in_every_format(options):
    done = run(CASES["merged_decoder"](11), effort="fast", **options)
    assert pooled_db(*in_use(done, done.samples)) > 12


def test_a_state_that_is_always_zero_is_named():
    model, samples = CASES["zero_state_stream"](11)
    result = run((model, samples)).result
    assert "right" in result.unmet
    assert any("Input 'state' is zero in every sample" in warning for warning in result.warnings)
    assert "right" not in run((model, fresh("zero_state_stream", 11))).result.unmet


@SEEDS
def test_quiet_samples_are_right_in_use(seed):
    exact, found = in_use(run(CASES["quiet_samples"](seed)), fresh("quiet_samples", seed))
    assert min(map(sqnr_db, exact, found)) >= 15


@SEEDS
def test_a_small_channel_is_right_in_use(seed):
    both = in_use(run(CASES["one_small_channel"](seed)), fresh("one_small_channel", seed))
    assert pooled_db(*([y[:, -64:] for y in side] for side in both)) >= 15


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("name", "cause"),
    [("quiet_samples", "quietest samples"), ("one_small_channel", "small channel")],
)
def test_with_no_search_the_warning_names_the_cause(name, cause, seed):
    warnings = run(CASES[name](11), effort="fast", seed=seed).result.warnings
    assert any(cause in warning for warning in warnings)


def test_weights_in_unknown_operators_are_counted():
    model, samples = CASES["blocked_layout_convs"](11)
    if not any("nchwc" in node.domain for node in model.graph.node):
        pytest.skip("onnxruntime has no blocked layout on this processor")
    result = run((model, samples)).result
    assert result.quantized_share < 0.05 and "smaller" in result.unmet
    assert any("Quantize the original export" in warning for warning in result.warnings)
    assert "not smaller" in render_text([result], color=False, verbose=False).splitlines()[0]


def test_a_random_model_passes_on_the_same_draws_and_stays_random():
    done = run(CASES["noisy_vocoder"](11), min_sqnr=20)
    assert done.result.status == "ok"
    first, second = outputs_of(done.model, done.samples[:1] * 2)
    assert sqnr_db(first[0], second[0]) < 20
    still = [feed | {"temperature": np.zeros(1, np.float32)} for feed in done.samples[:8]]
    assert pooled_db(*in_use(done, still)) == pytest.approx(done.result.sqnr_db, abs=3)


@pytest.mark.parametrize("name", ["no_detections", "all_nan_output"])
def test_no_evidence_is_not_a_pass(name):
    gated, plain = (run(CASES[name](11), **x).result for x in ({"min_sqnr": 20}, {}))
    assert (gated.status, plain.status) == ("gate_missed", "ok")
    assert math.isnan(plain.sqnr_db) and "right" in plain.unmet
    assert "no evidence" in gated.gates[0].message


def test_a_scikit_learn_pipeline_is_quantized_compared_and_inspected(cli, tmp_path):
    done = run(CASES["zipmap_twice_imported"](11))
    assert done.result.size.ratio > 2.5 and done.result.sqnr_db > 20
    assert quantize_cli.compare(done.source, done.model, done.samples).status == "ok"
    onnx.save(done.model, tmp_path / "m.onnx")
    assert cli("inspect", tmp_path / "m.onnx").returncode == 0


def test_a_model_that_amplifies_rounding_gets_a_verdict_that_says_so():
    n = net()
    y = n.op("Sin", n.op("Mul", n.conv(n.conv(n.input("x", IMAGE))), 1e7))
    result = run(n.done(n.op("Dropout", y, 0.5, np.array(True)), IMAGE)).result
    assert (result.status, "right" in result.unmet) == ("ok", True)
    assert any("differs from itself" in warning for warning in result.warnings)


def harder(seed):
    """A random graph, perhaps with quiet samples or a small channel, and a source of feeds."""
    (model, samples), rng = random_case(seed), np.random.default_rng(seed)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for tensor in weights.values() if seed % 3 == 1 else ():
        values = onnx.numpy_helper.to_array(tensor)
        if tensor.name in (node.input[-1] for node in model.graph.node[-2:]):
            small = np.where(np.arange(values.shape[-1]) == 3, 1e-3, 1).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values * small, tensor.name))

    quiet = 10 ** rng.uniform(-3, -1)

    def feeds(count):
        gains = np.where(rng.random(count) < 0.25 * (seed % 3 == 2), quiet, 1)
        shapes = (samples[i % len(samples)]["x"].shape for i in range(count))
        return [
            {"x": (g * rng.normal(size=s)).astype("f4")} for g, s in zip(gains, shapes, strict=True)
        ]

    return model, feeds


@pytest.mark.parametrize("seed", range(100, 136))
def test_a_verdict_with_no_accuracy_warning_holds_on_fresh_feeds(seed):
    model, feeds = harder(seed)
    done = run((model, feeds(48)), effort=("fast", "balanced")[seed % 2])
    exact, found = in_use(done, feeds(64))
    by_channel = map(sqnr_db, *(np.concatenate(side).T for side in (exact, found)))
    by_sample = np.percentile(list(map(sqnr_db, exact, found)), 10)
    measured = min(pooled_db(exact, found), by_sample, *by_channel)
    assert "right" in done.result.unmet or measured >= min(done.result.sqnr_db - 6, 20)


def test_a_large_offset_does_not_flatter_a_prediction():
    rng = np.random.default_rng(0)
    model = jobs.model_of(
        "(float[1, 48] x) => (float[1, 2] place)",
        "h = MatMul(x, a)  y = MatMul(h, b)  place = Add(y, city)",
        a=rng.normal(size=(48, 200)) / 7,
        b=rng.normal(size=(200, 2)) / 200,
        city=[37.7, -122.4],
    )
    done = run((model, jobs.noise(128, "x", 1, 48)))
    exact, found = (
        np.array(side) - [37.7, -122.4] for side in in_use(done, jobs.noise(99, "x", 1, 48, seed=1))
    )
    assert done.result.sqnr_db == pytest.approx(sqnr_db(exact, found), abs=3)
    assert done.result.outputs[0].agreement is None


def test_the_scores_of_a_zipmap_give_top_1(tmp_path):
    model, samples = CASES["zipmap_twice_imported"](11)
    rows = (row for _, scores in outputs_of(model, samples) for row in scores)
    np.save(tmp_path / "labels.npy", [np.argmax(list(row.values())) for row in rows])
    result = run((model, samples), labels=tmp_path / "labels.npy", effort="fast").result
    assert result.task.float_score == 1
