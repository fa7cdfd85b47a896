from dataclasses import replace

import numpy as np
import pytest

import quantize_cli
from quantize_cli.recipe.effort import EFFORTS
from quantize_cli.report.page import render_html
from quantize_cli.support.lazy import evenly
from tests.harness import outputs_of, run, sqnr_db
from tests.models.networks import language_model, net, one_fragile_layer, residual_cnn
from tests.models.traps import ROWS


def raised(done):
    return {layer.name: layer.precision for layer in done.result.layers if layer.raised}


def test_only_the_harmful_layer_is_raised_and_it_keeps_8_bit_weights():
    done = run(one_fragile_layer(), form="qdq")
    assert raised(done) == {"fragile": "weights"}
    assert done.result.layers[2].reason == "to reach 20 dB"
    assert done.sqnr_db() > 20


def test_fast_effort_warns_instead_of_searching():
    done = run(one_fragile_layer(), effort="fast")
    assert (done.result.exit_code, raised(done)) == (0, {})
    assert any("under 20 dB" in warning for warning in done.result.warnings)


def test_min_sqnr_moves_the_floor():
    usual = run(residual_cnn())
    floor = round(usual.result.sqnr_db) + 3
    strict = run(residual_cnn(), min_sqnr=floor)
    assert not raised(usual)
    assert raised(strict)
    assert strict.sqnr_db() >= floor


def test_a_gate_is_held_on_a_kind_of_sample_that_the_first_few_lack(monkeypatch):
    # A search can afford only six samples of a large model.
    monkeypatch.setitem(EFFORTS, "balanced", replace(EFFORTS["balanced"], trial_work=0))
    n = net()
    h = n.relu(n.op("MatMul", n.input("x", (16, 32)), n.weight(32, 32, axis=1)))
    model, _ = n.done(n.op("MatMul", h, n.weight(32, 32, axis=1)), (16, 32))
    quiet = set(range(0, 28, 4)) - set(evenly(range(28), 6))
    samples = [{"x": n.noise(16, 32) / (30 if i in quiet else 1)} for i in range(32)]
    done = run((model, samples[:28]), eval_data=samples[28:], min_sqnr=25)
    assert done.result.status == "ok"
    exact, found = (outputs_of(x, samples) for x in (model, done.model))
    assert min(sqnr_db(exact[i][0], found[i][0]) for i in quiet) > 25


def test_a_floor_that_only_float_meets_misses_the_gate():
    done = run(one_fragile_layer(), min_sqnr=150)
    assert (done.result.status, done.model) == ("gate_missed", None)


def test_on_qnn_the_floor_raises_layers_to_16_bits():
    # Any louder, and its 8-bit weights would be the limit.
    done = run(one_fragile_layer(loudness=15), target="qnn", min_sqnr=16)
    assert raised(done) == {"fragile": "int16"}
    assert done.result.status == "ok"


def test_max_drop_is_the_target_of_the_same_search():
    model, samples = one_fragile_layer()

    def closeness(outputs, feeds):
        exact = np.array([y[0] for y in outputs_of(model, list(feeds))])
        found = np.array([next(iter(y.values())) for y in outputs])
        return 1 - 0.3 * np.abs(found - exact).mean() / np.abs(exact).mean()

    settings = {"eval_data": samples[12:], "metric": closeness, "min_sqnr": -50, "form": "qdq"}
    loose, tight = (run((model, samples[:12]), max_drop=d, **settings) for d in (100, 10))
    assert not raised(loose)
    assert "fragile" in raised(tight)
    assert tight.result.task.drop_percent < 10 < loose.result.task.drop_percent


def test_the_samples_behind_the_reported_figures_do_not_shape_the_model():
    model, samples = one_fragile_layer()
    first, second = (
        run((model, samples[:12]), eval_data=s) for s in (samples[12:18], samples[18:])
    )
    assert first.model.graph == second.model.graph
    assert first.result.sqnr_db != second.result.sqnr_db


def test_a_model_that_draws_random_numbers_is_judged_on_the_same_draws():
    n = net()
    h = n.dense(n.input("x", ROWS))
    done = run(n.done(n.op("Add", h, n.op("RandomNormalLike", h)), ROWS))
    assert done.precisions == ["int8"]
    assert any("same random numbers" in note for note in done.result.notes)
    assert done.result.sqnr_db > 30
    assert not any("under 20 dB" in warning for warning in done.result.warnings)


def test_analyze_ranks_by_harm_and_its_overrides_reach_the_floor(tmp_path):
    case = one_fragile_layer()
    analysis = quantize_cli.analyze(*case)
    worst, second = analysis.layers[:2]
    assert worst.name == "fragile"
    assert worst.alone_db < 20 < second.alone_db
    assert analysis.sqnr_db < 20 < worst.cumulative_db <= analysis.layers[-1].cumulative_db

    (tmp_path / "o.toml").write_text(analysis.overrides)
    done = run(case, overrides=tmp_path / "o.toml", effort="fast")
    assert done.sqnr_db() > 20


def test_max_effort_refits_on_quantized_inputs_and_loses_nothing():
    balanced, best = (run(residual_cnn(), effort=e, simulate_bits=4) for e in ("balanced", "max"))
    assert best.result.refinements["rounding on quantized inputs"] > 0
    assert best.sqnr_db() > balanced.sqnr_db()


def test_a_floor_that_is_out_of_reach_does_not_undo_the_other_layers(tmp_path):
    (tmp_path / "o.toml").write_text('[precision]\nfragile = "int8"')
    done = run(one_fragile_layer(), overrides=tmp_path / "o.toml")
    assert done.precisions == ["int8"] * 5
    assert any("under 20 dB" in warning for warning in done.result.warnings)


def test_a_size_limit_is_spent_on_accuracy_and_one_too_small_names_the_least():
    case, options = language_model(tied=False), {"weights": "int4", "form": "ort"}
    usual = run(case, **options).result
    limits = [round(x * usual.size.quantized_bytes) for x in (1.15, 1.3, 0.5)]
    small, large, too_small = (run(case, max_size=x, **options).result for x in limits)
    assert usual.sqnr_db + 0.5 < small.sqnr_db < large.sqnr_db
    assert small.size.quantized_bytes <= limits[0] < large.size.quantized_bytes <= limits[1]
    least = too_small.size.quantized_bytes
    assert (
        least <= usual.size.quantized_bytes + 99
        and f"{least:,} bytes" in too_small.gates[0].message
    )
    assert run(case, max_size=least + 9, **options).result.status == "ok"


def test_harm_by_blocks_finds_the_fragile_layer_in_fewer_runs(monkeypatch):
    by_layer = run(one_fragile_layer(), form="qdq")
    monkeypatch.setitem(EFFORTS, "balanced", replace(EFFORTS["balanced"], blocks=2))
    by_block = run(one_fragile_layer(), form="qdq")
    assert raised(by_block) == {"fragile": "weights"}
    assert by_block.result.search_runs < by_layer.result.search_runs
    harms = [done.result.layers[2].harm_db for done in (by_layer, by_block)]
    assert harms[1] == pytest.approx(harms[0], abs=1)


def test_the_report_plots_the_frontier_through_the_chosen_point():
    result = run(one_fragile_layer(), form="qdq").result
    (chosen,) = (point for point in result.frontier if point.chosen)
    assert chosen.size_bytes == result.size.quantized_bytes
    finest = max(result.frontier, key=lambda point: point.closeness_db)
    assert finest.closeness_db > chosen.closeness_db + 3 and finest.size_bytes > chosen.size_bytes
    assert "The frontier" in (page := render_html([result])) and ">chosen<" in page


def test_a_floor_that_the_check_finds_missed_gets_a_second_allocation():
    n = net()
    model, samples = n.done(n.dense(n.relu(n.dense(n.input("x", (16, 32))))), (16, 32))
    positive = [{"x": np.abs(feed["x"])} for feed in samples[:16]]
    done = run((model, positive), eval_data=samples[16:])
    assert done.result.data.looks == 2 and done.result.floor.passed
    assert any(layer.raised for layer in done.result.layers)
