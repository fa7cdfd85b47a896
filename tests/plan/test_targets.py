import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantize_cli.audit.rules import violations
from quantize_cli.errors import InputError
from quantize_cli.plan.targets import TARGETS
from quantize_cli.runtime.processor import kernels_saturate
from tests.harness import initializers, optimized_op_types, outputs_of, run, sqnr_db
from tests.models.networks import language_model, net, residual_cnn
from tests.models.traps import CASES, TOKENS

MODELS = [residual_cnn, language_model]


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("target", TARGETS)
def test_every_target_gets_a_valid_accurate_file_that_meets_its_rules(target, build):
    done = run(build(), target=target)
    onnx.checker.check_model(done.model, full_check=True)
    assert violations(ir.from_proto(done.model), target) == []
    assert done.sqnr_db(optimize=False) >= 20
    assert done.result.sqnr_db >= 20


@pytest.mark.parametrize("target", ["openvino", "tensorrt", "qnn"])
def test_a_speed_measured_here_is_not_offered_for_another_runtime(target):
    result = run(residual_cnn(), target=target, effort="fast").result
    assert result.speed is None
    assert any("Speed was not measured" in note for note in result.notes)
    with pytest.raises(InputError, match=r"--tune .* says nothing about --target"):
        run(residual_cnn(), target=target, tune=True)


def test_full_range_weights_are_checked_in_exact_arithmetic_where_kernels_saturate():
    done = run(CASES["saturating_products"](), target="vnni", effort="fast")
    assert done.result.sqnr_db > 30
    assert any("saturate" in note for note in done.result.notes) == kernels_saturate()
    assert (done.sqnr_db() < 20) == kernels_saturate()


@pytest.mark.parametrize("build", MODELS)
def test_openvino_runs_the_weighted_layers_in_8_bits(build, tmp_path):
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    done = run(build(), target="openvino")
    onnx.save(done.model, tmp_path / "m.onnx")
    compiled = openvino.Core().compile_model(
        tmp_path / "m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    layers = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
    precisions = [
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) in ("Convolution", "FullyConnected")
    ]
    assert len(precisions) == sum(layer.op_type != "Gather" for layer in done.result.layers)
    assert set(precisions) <= {"u8", "i8"}
    exact = [y[0] for y in outputs_of(done.source, done.samples)]
    assert sqnr_db(exact, [compiled(feed)[0] for feed in done.samples]) > 25


def test_qnn_pins_shapes_from_samples_that_agree_and_says_so():
    done = run(language_model(), target="qnn", effort="fast")
    assert [d.dim_value for d in done.model.graph.input[0].type.tensor_type.shape.dim] == [1, 48]
    assert any("pinned ids:1x48" in note for note in done.result.notes)


def test_qnn_keeps_padded_tokens_out_of_attention():
    model, samples = language_model()
    for feed in samples:
        feed["attention_mask"][:, 8:] = 0
    assert run((model, samples), target="qnn").sqnr_db(focus=np.s_[:, :8], optimize=False) > 25


def test_qnn_saturates_a_mask_that_leads_to_no_softmax():
    n = net()
    kept = n.op("Where", np.arange(12)[:, None] < 8, n.dense(n.input("x", TOKENS)), -np.inf)
    y = n.dense(n.op("ReduceMax", kept, axes=[1]))
    assert run(n.done(y, (1, 1, 32)), target="qnn").sqnr_db(optimize=False) > 20


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dynamic_shapes", {}, "--input-shape"),
        ("if_branches", {}, "cannot run If"),
        ("plain_cnn", {"exclude_op": ["Gemm"]}, "cannot meet the rules"),
    ],
)
def test_qnn_refuses_a_model_that_cannot_meet_its_rules(name, options, message):
    with pytest.raises(InputError, match=message):
        run(CASES[name](), target="qnn", effort="fast", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "qnn", "mode": "dynamic"},
        {"target": "tensorrt", "activations": "int16"},
        {"mode": "weights", "activations": "int16"},
        {"mode": "dynamic", "weights": "int4"},
    ],
)
def test_a_combination_that_cannot_run_is_refused_with_those_that_can(options):
    with pytest.raises(InputError, match="runs --mode static"):
        run(residual_cnn(), **options)


@pytest.mark.parametrize(
    ("options", "kernel", "least_db"),
    [
        ({"mode": "dynamic"}, "MatMulIntegerToFloat", 25),
        ({"mode": "weights"}, "MatMul", 30),
        ({"weights": "int4", "block_size": 32}, "MatMulNBits", 10),
    ],
)
@pytest.mark.parametrize("with_data", [False, True])
def test_formats_without_static_ranges_need_no_data(options, kernel, least_db, with_data, tmp_path):
    model, samples = language_model()
    done = run((model, samples if with_data else None), **options)
    done.samples = samples
    assert kernel in optimized_op_types(done.model, tmp_path)
    assert done.sqnr_db() > least_db
    assert bool(done.result.outputs) == with_data
    assert done.result.size.ratio > 3.3


def test_int4_keeps_the_table_in_8_bits_and_spends_little_size_on_the_floor(monkeypatch):
    monkeypatch.setattr("quantize_cli.recipe.options.DEFAULT_FLOOR_DB", 30)
    layers = run(language_model(tied=False), weights="int4").result.layers
    dense = [layer for layer in layers if layer.op_type == "MatMul"]
    raised = sum(layer.parameters for layer in dense if layer.precision == "weights")
    assert layers[0].precision == "weights"
    assert 0 < raised <= 0.3 * sum(layer.parameters for layer in dense)


def test_int4_leaves_a_tied_head_in_the_8_bits_of_its_table():
    result = run(language_model(), weights="int4", effort="fast").result
    assert (result.layers[-1].precision, result.refinements["tied table"]) == ("weights", 1)


def test_int16_activations_are_more_exact_and_come_with_a_warning_on_the_cpu():
    narrow, wide = (run(residual_cnn(), activations=kind) for kind in ("int8", "int16"))
    assert initializers(wide.model, onnx.TensorProto.UINT16)
    assert wide.sqnr_db() > narrow.sqnr_db() + 2
    assert any("compute in float" in warning for warning in wide.result.warnings)


def test_simulated_widths_gain_about_6_db_a_bit():
    runs = [run(residual_cnn(), simulate_bits=bits, effort="fast") for bits in (2, 6, 8, 10, 16)]
    two, six, eight, ten, sixteen = (done.sqnr_db() for done in runs)
    assert two < six < ten < sixteen
    assert 8 < eight - six < 16
    assert "QuantizeLinear" not in runs[0].op_types
    assert max(np.abs(w).max() for w in initializers(runs[1].model, onnx.TensorProto.INT8)) == 31


def test_a_missing_provider_is_an_error_and_no_fall_back():
    with pytest.raises(InputError, match="CPUExecutionProvider"):
        run(residual_cnn(), provider="nonesuch")
