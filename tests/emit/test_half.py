"""float16, against onnx's reference evaluator, which really computes each node in its own type."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import quantize_cli
from quantize_cli import InputError
from tests.harness import initializers, outputs_of, run, sqnr_db
from tests.models.networks import language_model, net, residual_cnn

HALF = {"activations": "float16"}


def reference_db(done):
    samples, evaluator = done.samples[:4], ReferenceEvaluator(done.model)
    found = [evaluator.run(None, feed)[0] for feed in samples]
    assert np.isfinite(found).all()
    return sqnr_db([y[0] for y in outputs_of(done.source, samples)], found)


def scaled_between_layers(factor):
    n = net()
    x = n.dense(n.relu(n.dense(n.input("x", (16, 32)))))
    for step in (factor, factor, 1 / factor, 1 / factor):
        x = n.op("Abs", n.op("Mul", x, n.op("Sign", x)))
        x = n.op("Add", n.op("Mul", x, step), n.op("Mul", n.op("Neg", x), step / 2))
    return n.done(n.dense(n.relu(n.dense(n.op("Mul", x, 16.0)))), (16, 32))


def spelled_out_norm(size, epsilon):
    n = net()
    x = n.op("Mul", n.dense(n.input("x", (16, 32))), size)
    power = n.op("ReduceMean", n.op("Mul", x, x), axes=[-1])
    return n.done(n.dense(n.op("Div", x, n.op("Sqrt", n.op("Add", power, epsilon)))), (16, 32))


@pytest.mark.parametrize("case", [residual_cnn, language_model])
def test_it_halves_the_file_and_prints_what_float16_really_gives(case):
    done = run(case(), target="cuda", **HALF)  # Like the evaluator, it has wider sums than ARM.
    assert done.result.size.ratio > 1.9
    assert 45 < done.result.outputs[0].pooled_sqnr_db < 75
    assert done.result.outputs[0].pooled_sqnr_db == pytest.approx(reference_db(done), abs=6)
    assert done.op_types.count("Cast") <= 3
    for ports in ("input", "output"):
        before, after = (getattr(model.graph, ports) for model in (done.source, done.model))
        assert list(before) == list(after)


def test_weights_alone_are_stored_and_computed_in_float32():
    stored, computed = run(residual_cnn(), weights="float16"), run(residual_cnn(), **HALF)
    assert stored.result.size.ratio > 1.9
    assert stored.result.sqnr_db > computed.result.sqnr_db
    casts = [node for node in stored.model.graph.node if node.op_type == "Cast"]
    assert {node.attribute[0].i for node in casts} == {onnx.TensorProto.FLOAT}


@pytest.mark.parametrize(
    "case",
    [
        scaled_between_layers(2000.0),
        scaled_between_layers(1 / 2000),
        spelled_out_norm(400.0, 1e-5),
        spelled_out_norm(2e-4, 1e-12),
    ],
    ids=["overflows", "vanishes", "squares overflow", "squares vanish"],
)
def test_values_that_do_not_fit_stay_in_float32(case):
    done = run(case, **HALF)
    assert reference_db(done) > 45
    assert set(done.precisions) == {"float16"}
    assert any("overflow or vanish" in note for note in done.result.notes)


def test_the_check_sees_an_overflow_that_the_cpu_provider_hides(monkeypatch):
    monkeypatch.setattr("quantize_cli.stages.calibrate.unsafe_in_float16", lambda *_: frozenset())
    case = spelled_out_norm(400.0, 1e-3)
    careless = run(case, effort="fast", **HALF)
    assert careless.sqnr_db() > 45
    assert careless.result.sqnr_db < 3
    assert quantize_cli.compare(case[0], careless.model, case[1]).sqnr_db < 3


@pytest.mark.parametrize(("weights", "smaller"), [("int8", 3.5), ("int4", 4)])
def test_it_goes_with_integer_weights(weights, smaller):
    done = run(language_model(tied=False), weights=weights, min_sqnr=5, **HALF)
    assert done.result.size.ratio > smaller
    assert done.result.outputs[0].pooled_sqnr_db == pytest.approx(reference_db(done), abs=1.5)
    assert initializers(done.model, onnx.TensorProto.FLOAT16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "float8"}, "does not run on cpu, but on tensorrt.*--weights int4"),
        (HALF | {"target": "qnn"}, "does not run on qnn.*runs --mode static, --activations int16"),
        (HALF | {"mode": "dynamic"}, "cannot go with --activations float16"),
        ({"activations": "int16", "target": "web"}, "does not run on web"),
    ],
)
def test_a_format_that_the_target_cannot_run_lists_those_that_it_can(options, message):
    with pytest.raises(InputError, match=message):
        run(residual_cnn(), **options)


@pytest.mark.parametrize("summing", ["ReduceSum", "MatMul", "CumSum"])
def test_a_sum_over_time_does_not_overflow_on_a_far_longer_input(summing):
    n = net()
    x = n.op("Mul", n.dense(n.input("x", (1, "frames", 32))), 4.0)
    frames = n.op("Cast", n.op("Gather", n.op("Shape", x), 1), to=1)
    if summing == "MatMul":
        products = n.op("MatMul", n.op("Transpose", x, perm=[0, 2, 1]), x)
        total = n.op("ReduceMax", products, axes=[1])
    elif summing == "CumSum":
        total = n.op("ReduceMax", n.op("CumSum", n.op("Mul", x, x), 1), axes=[1])
    else:
        total = n.op("ReduceSum", n.op("Mul", x, x), (1,))
    y = n.dense(n.op("Div", x, n.op("Sqrt", n.op("Div", total, frames))))
    done = run(n.done(y, (1, "frames", 32), lambda _: {"x": n.noise(1, 50, 32)}), **HALF)
    done.samples = [{"x": n.noise(1, 8000, 32)}]
    assert reference_db(done) > 45
    assert set(done.precisions) == {"float16"}
