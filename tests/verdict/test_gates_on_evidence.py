"""Whole runs whose gates are held against the truth on fresh samples."""

import numpy as np
import onnx
import pytest

from benchmarks.gates import KINDS, accuracy_gates, rows, write_classifier
from quantize_cli.report.text import render_text
from tests.harness import outputs_of, run, sqnr_db


@pytest.fixture
def model(tmp_path):
    write_classifier(tmp_path / "m.onnx", 0)
    return onnx.load(tmp_path / "m.onnx")


def in_use(done, kind):
    fresh = [{"x": rows(kind, 20_000, 999)}]
    return [outputs_of(x, fresh)[0][0] for x in (done.source, done.model)]


@pytest.mark.parametrize("kind", KINDS)
def test_no_gate_passes_just_above_the_truth(kind, tmp_path):
    found = list(accuracy_gates(tmp_path, kind, seeds=3, models=1))
    assert [x["false passes %"] for x in found] == [0, 0, 0]
    assert found[1]["passes with room %"] > 50


@pytest.mark.parametrize("seed", range(4))
def test_samples_of_uneven_size_pass_with_a_model_that_holds_on_others(model, seed):
    done = run((model, rows("heavy-tailed", 256, seed)), min_sqnr=25)
    assert done.result.status == "ok" and sqnr_db(*in_use(done, "heavy-tailed")) >= 25


def test_the_frames_of_four_scenes_count_as_four(model):
    frames = rows("gaussian", 4, 0).repeat(64, axis=0) + 0.02 * rows("gaussian", 256, 1)
    result = run((model, frames), min_sqnr=30).result
    assert result.exit_code == 1
    assert any("128 checked samples count as 2" in note for note in result.notes)


@pytest.mark.parametrize("count", [2, 256])
def test_too_few_samples_leave_a_gate_undecided(model, count):
    # With 8-bit weights, enough answers change on some processors to miss the gate outright.
    options = {"task": "classify", "weights": "float16", "min_agreement": 99.9}
    result = run((model, rows("gaussian", count, 0)), **options).result
    assert result.exit_code == 1 and result.gates[0].outcome == "undecided"
    assert render_text([result], color=False, verbose=False).startswith("Gate undecided")


def test_an_undecided_gate_says_how_many_samples_it_needs(model):
    case, options = (model, rows("gaussian", 64, 0)), {"weights": "float16", "task": "classify"}
    (gate,) = run(case, min_agreement=99, **options).result.gates
    assert 300 < gate.needed < 450 and f"About {gate.needed} checked samples" in gate.message
    assert run((model, rows("gaussian", 900, 0)), min_agreement=99, **options).result.status == "ok"


@pytest.mark.parametrize(
    ("count", "gate"), [(256, {"min_sqnr": 25}), (2000, {"min_agreement": 95, "task": "classify"})]
)
def test_a_model_well_clear_of_its_gate_passes_in_integers(model, count, gate):
    result = run((model, rows("gaussian", count, 0)), **gate).result
    assert result.status == "ok" and all(layer.integer_kernel for layer in result.layers)


def test_a_default_result_holds_its_floor_on_fresh_samples(model):
    exact, found = in_use(run((model, rows("gaussian", 256, 0)), task="classify"), "gaussian")
    assert np.mean(exact.argmax(axis=1) == found.argmax(axis=1)) >= 0.98


def test_a_format_that_cannot_hold_the_floor_says_so_first(model):
    result = run((model, rows("gaussian", 256, 0)), task="classify", weights="int4").result
    first = render_text([result], color=False, verbose=False).splitlines()[0]
    assert result.exit_code == 0 and first.startswith("Under its quality floor (use 8-bit weights")


def test_a_count_that_is_under_the_floor_by_chance_costs_no_second_try(model):
    found = (run((model, rows("gaussian", 96, x)), task="classify").result for x in range(40))
    result = next(x for x in found if x.agreement.percent < 98 < x.agreement.expected)
    assert result.data.looks == 1 and result.next_step is None and "right" not in result.unmet
    assert any("seems held by the answers' margins" in note for note in result.notes)
