import numpy as np
import pytest

from quantize_cli import InputError
from quantize_cli.drivers.state import evident_states
from quantize_cli.numerics.tensors import TensorSpec
from tests.harness import run, session_of, sqnr_db
from tests.models.jobs import noise, recurrent


def streamed(model, sequences):
    session, found = session_of(model), []
    for sequence in sequences:
        state = np.zeros((1, 32), np.float32)
        for step in sequence["x"]:
            y, state = session.run(None, {"x": step, model.graph.input[1].name: state})
            found.append(y)
    return found


def test_the_printed_figure_is_that_of_a_run_on_the_models_own_state():
    others = noise(6, "x", 150, 1, 24, seed=1)
    done = run(
        (recurrent(), noise(8, "x", 150, 1, 24)),
        state="state_in=state_out",
        eval_data=others,
        effort="fast",
    )
    measured = sqnr_db(streamed(done.source, others), streamed(done.model, others))
    assert [x.name for x in done.result.outputs] == ["y"]
    assert done.result.sqnr_db == pytest.approx(measured, abs=0.1)
    assert done.result.data.check_samples == 6


def test_the_search_holds_the_floor_over_whole_sequences():
    case, others = (
        (recurrent(memory=0.9998), noise(8, "x", 400, 1, 24)),
        noise(4, "x", 400, 1, 24, seed=1),
    )
    plain, held = run(case, effort="fast"), run(case)
    before, after = (
        sqnr_db(streamed(x.source, others), streamed(x.model, others)) for x in (plain, held)
    )
    assert before < 20 < after and "right" in plain.result.unmet


@pytest.mark.parametrize("shape", [(30, 1, 24), (30, 24)])
@pytest.mark.parametrize("names", [("state_in", "state_out"), ("input_3", "stack_2")])
def test_a_state_that_the_data_lacks_is_found_unasked(names, shape):
    result = run((recurrent(names), noise(8, "x", *shape)), effort="fast").result
    assert any(f"--state {names[0]}={names[1]}" in note for note in result.notes)
    assert (result.data.calibration_samples, result.data.check_samples) == (6, 2)


def test_samples_that_hold_their_state_stay_single_calls():
    feeds = [
        x | s for x, s in zip(noise(20, "x", 1, 24), noise(20, "state_in", 1, 32), strict=True)
    ]
    assert len(run((recurrent(), feeds), effort="fast").result.outputs) == 2


@pytest.mark.parametrize(
    ("state", "shape", "message"),
    [
        ("state_in", (9, 24), "expected INPUT=OUTPUT. The model's inputs are x, state_in"),
        ("state_in=y", (9, 24), "cannot feed"),
        ({"state_in": "state_out"}, (9, 23), "is not a sequence for input x"),
        ("state_in=state_out", (0, 24), "x has 0"),
    ],
)
def test_a_stream_that_cannot_run_is_refused(state, shape, message):
    with pytest.raises(InputError, match=message):
        run((recurrent(), noise(4, "x", *shape)), state=state)


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("h0 c0", "y cn hn", "h0=hn c0=cn"),
        ("h_in c_in", "y c_out h_out", "h_in=h_out c_in=c_out"),
        ("cache_1 cache_2", "y new_cache_2 new_cache_1", "cache_1=new_cache_1 cache_2=new_cache_2"),
        (
            "past_key_values.0.key",
            "y present.0.value present.0.key",
            "past_key_values.0.key=present.0.key",
        ),
        ("state", "y stateN", "state=stateN"),
        ("a b", "y p q", ""),
        ("state", "state_out", ""),
    ],
)
def test_states_of_one_shape_are_paired_only_by_their_names(inputs, outputs, pairs):
    given, made = (
        [TensorSpec(n, np.dtype("f4"), (1, 8)) for n in x.split()] for x in (inputs, outputs)
    )
    assert " ".join(map(str, evident_states(given, made))) == pairs
