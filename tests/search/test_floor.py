from dataclasses import replace

import numpy as np
import pytest

import quantize_cli
from quantize_cli.recipe.effort import EFFORTS
from quantize_cli.search.mixed_precision import Step, fewest_steps, steps_to_bare_floor
from quantize_cli.search.sensitivity import pooled_percent
from quantize_cli.support.lazy import evenly
from quantize_cli.tasks.judge import Standing
from tests.harness import outputs_of, run, sqnr_db
from tests.models.networks import net, one_fragile_layer, residual_cnn
from tests.models.traps import ROWS


def raised(done):
    return {layer.name: layer.precision for layer in done.result.layers if layer.raised}


def test_only_the_harmful_layer_is_raised_and_it_keeps_8_bit_weights():
    done = run(one_fragile_layer())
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
    assert any("16-bit convolutions are coarser" in note for note in done.result.notes)


def test_max_drop_is_the_target_of_the_same_search():
    model, samples = one_fragile_layer()

    def closeness(outputs, feeds):
        exact = np.array([y[0] for y in outputs_of(model, list(feeds))])
        found = np.array([next(iter(y.values())) for y in outputs])
        return 1 - 0.3 * np.abs(found - exact).mean() / np.abs(exact).mean()

    settings = {"eval_data": samples[12:], "metric": closeness, "min_sqnr": -50}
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


@pytest.mark.parametrize("needed", [{0}, {5}, {2, 17}, {19}, set(range(20))])
def test_steps_that_are_not_needed_are_taken_back(needed):
    steps = [Step(str(i), "weights", 1.0) for i in range(20)]
    kept = fewest_steps(steps, lambda some: needed <= {int(s.layer) for s in some}, budget=20)
    assert {int(step.layer) for step in kept} == needed


@pytest.mark.parametrize(("needed", "taken"), [(set(), {0, 1}), ({1}, {0, 1}), ({3}, {0, 1, 3})])
def test_a_margin_that_is_out_of_reach_gets_only_the_cheap_steps(needed, taken):
    steps = [Step(str(i), "weights", cost) for i, cost in enumerate([0.01, 0.03, 0.2, 0.3, 0.01])]
    kept = steps_to_bare_floor(steps, lambda some: needed <= {int(s.layer) for s in some}, 20)
    assert {int(step.layer) for step in kept} == taken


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


def test_a_lucky_count_is_pulled_to_the_rate_that_all_trials_show():
    unlucky, lucky, finer = Standing(20, 92), Standing(20, 100), Standing(40, 99.6)
    trials = [unlucky, lucky, finer]
    assert pooled_percent(unlucky, [unlucky]) == pytest.approx(92)
    assert [pooled_percent(x, trials) for x in trials] == pytest.approx([96, 96, 99.6])
