import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantize_cli.emit.writer import Writer
from quantize_cli.errors import ToolError
from quantize_cli.plan.choose import weight_format
from quantize_cli.runtime.processor import kernels_saturate
from quantize_cli.stages import calibrate as calibration
from quantize_cli.stages import prepare as baseline
from tests.harness import run
from tests.models import more_traps
from tests.models.networks import net, residual_cnn
from tests.models.traps import CASES
from tests.prune.encoders import EXPORTS, encoder, feed_for


def test_a_result_that_does_not_run_is_a_fault(monkeypatch):
    def wrong_length(self, bias, *_):
        return self.const(np.zeros(len(bias) + 1, np.float32))

    monkeypatch.setattr(Writer, "integer_bias", wrong_length)
    with pytest.raises(ToolError, match="does not run, so it was not written"):
        run(residual_cnn(), effort="fast")


@pytest.mark.skipif(not kernels_saturate(), reason="this processor's kernels do not saturate")
def test_kernels_that_disagree_with_the_model_as_written_are_caught(monkeypatch):
    monkeypatch.setattr(
        "quantize_cli.rounding.rounder.weight_format",
        lambda *args: dataclasses.replace(weight_format(*args), pair_safe=False),
    )
    warnings = run(CASES["saturating_products"](), effort="fast").result.warnings
    assert any("the model as written" in warning for warning in warnings)


def test_a_fold_that_changes_the_outputs_is_undone(monkeypatch):
    prepare = baseline.prepare

    def faulty(model, opset, rewrite):
        prepared = prepare(model, opset, rewrite=rewrite)
        if rewrite:
            next(node for node in prepared.graph if node.op_type == "Relu").op_type = "Abs"
        return prepared

    monkeypatch.setattr(baseline, "prepare", faulty)
    done = run(residual_cnn(), effort="fast")
    assert done.sqnr_db() > 25
    assert any("unfolded" in note for note in done.result.notes)


def test_a_larger_result_gets_a_warning():
    n = net()
    done = run(n.done(n.dense(n.input("x", (1, 2)), 2, 2), (1, 2)), effort="fast")
    assert any("larger than the float model" in warning for warning in done.result.warnings)


def test_a_branch_that_no_sample_reached_is_reported_and_gets_8_bit_weights():
    result = run(more_traps.CASES["unreached_branch"]()).result
    assert {x.precision for x in result.layers if x.reason == "no sample reached it"} == {"weights"}
    assert any("No sample reached" in warning for warning in result.warnings)


def test_saved_statistics_spare_another_method_the_calibration_pass(monkeypatch, tmp_path):
    settings = {"effort": "fast", "stats": [tmp_path / "s.stats"]}
    run(residual_cnn(), method="kl", **settings)
    fresh = run(residual_cnn(), method="mse", effort="fast")
    monkeypatch.setattr(calibration, "collect", None)
    assert run(residual_cnn(), method="mse", **settings).model.graph == fresh.model.graph


def test_statistics_of_parts_merge_into_the_model_that_one_run_gives(tmp_path):
    model, samples = residual_cnn()
    settings = {"effort": "fast", "method": "kl", "eval_data": samples[20:]}
    paths = [tmp_path / "a.stats", tmp_path / "b.stats"]
    for path, part in zip(paths, (samples[:9], samples[9:20]), strict=True):
        run((model, part), stats=[path], **settings)
    merged, whole = (
        run((model, samples[:2]), stats=paths, **settings),
        run((model, samples[:20]), **settings),
    )
    assert merged.model.graph == whole.model.graph


def encoder_case(name):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    return model, [feed_for(ir.from_proto(model), lengths=(n, 5)) for n in range(6, 14)]


def test_pruning_s_loss_is_reported_apart_and_raises_no_layer():
    result = run(
        encoder_case("meanbert-script-sdpa-17"), prune_tokens=0.3, prune_merge=False
    ).result
    pruning, quantization = result.pruning.outputs[0], result.pruning.quantization_outputs[0]
    assert pruning.sqnr_db < 20 < quantization.sqnr_db
    assert result.sqnr_db == pytest.approx(pruning.sqnr_db, abs=1)
    assert result.pruning.speedup > 0
    assert not any(layer.raised for layer in result.layers)


def test_noise_that_is_small_beside_pruning_s_loss_raises_no_layer(monkeypatch):
    monkeypatch.setattr("quantize_cli.recipe.options.DEFAULT_FLOOR_DB", 60)
    case = encoder_case("meanbert-script-sdpa-17")
    for share, raises in ((0.3, False), (1.0, True)):
        assert any(layer.raised for layer in run(case, prune_tokens=share).result.layers) == raises


def test_a_gate_applies_to_pruning_and_quantization_together():
    case = encoder_case("meanbert-script-sdpa-17")
    done = run(case, prune_tokens=0.3, prune_merge=False, min_sqnr=20)
    assert done.result.status == "gate_missed"


def test_quantization_is_measured_with_the_tokens_that_the_float_model_kept():
    """A model that keeps other tokens differs by about as much as pruning itself loses."""
    model = encoder()
    case = ir.to_proto(model), [feed_for(model, lengths=(n, 40)) for n in range(60, 188)]
    pruned, whole = (run(case, effort="fast", **x).result for x in ({"prune_tokens": 0.3}, {}))
    assert pruned.pruning.quantization_outputs[0].sqnr_db > whole.sqnr_db - 4


def test_padding_is_still_seen_where_the_target_softens_masks():
    model, feeds = encoder_case("meanbert-script-sdpa-17")
    losses = [
        run((model, feeds[-1:]), prune_tokens=0.5, effort="fast", target=target).result.pruning
        for target in ("cpu", "qnn")
    ]
    assert losses[1].outputs[0].sqnr_db == pytest.approx(losses[0].outputs[0].sqnr_db, abs=0.1)


def test_an_accelerator_s_rounding_still_picks_the_tokens_that_matter():
    case = encoder_case("vit-script-eager-14")
    cpu, qnn = (run(case, prune_tokens=0.7, effort="fast", target=x) for x in ("cpu", "qnn"))
    assert qnn.result.outputs[0].pooled_sqnr_db > cpu.result.outputs[0].pooled_sqnr_db - 3


def test_a_large_loss_from_pruning_is_warned_of_unless_a_task_score_judges_it():
    case, options = encoder_case("vit-script-eager-14"), {"prune_tokens": 0.5, "effort": "fast"}
    unscored, scored = (run(case, **options, **x).result for x in ({}, {"metric": lambda *_: 1.0}))
    assert any("what pruning costs" in warning for warning in unscored.warnings)
    assert not any("dB" in warning for warning in scored.warnings)


def test_merging_is_reported_and_loses_less_than_dropping():
    case = encoder_case("meanbert-script-sdpa-17")
    merged, dropped = (
        run(case, prune_tokens=0.3, effort="fast", **options).result
        for options in ({}, {"prune_merge": False})
    )
    assert (merged.pruning.merged, dropped.pruning.merged) == (True, False)
    assert merged.sqnr_db > dropped.sqnr_db + 3


def test_a_classifier_s_last_layer_is_cut_to_the_first_token_by_default():
    done = run(encoder_case("bert-script-sdpa-17"), effort="fast")
    assert any("only the first token" in note for note in done.result.notes)
    assert done.sqnr_db() > 20


def test_an_unreached_layer_is_found_even_if_it_reads_an_outer_tensor():
    model, samples = CASES["if_branches"]()
    result = run((model, [feed for feed in samples if feed["flag"]]), effort="fast").result
    assert [layer.reason for layer in result.layers].count("no sample reached it") == 2
