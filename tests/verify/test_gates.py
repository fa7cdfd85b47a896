import dataclasses
import math

import pytest

from quantize_cli.errors import InputError
from quantize_cli.recipe.options import Gates
from quantize_cli.result import DataSummary, OutputQuality, Result, Size, Speed, TaskScore
from quantize_cli.verify.gates import apply_gates

MEASURED = Result(
    status="ok",
    model="m.onnx",
    output="m.int8.onnx",
    data=DataSummary("samples", 28, 4, held_out=True, synthetic=False),
    size=Size(4000, 1000),
    speed=Speed(3.0, 2.0, speedup=1.5, low=1.4, high=1.6, rounds=20, threads=2, provider="cpu"),
    outputs=(OutputQuality("boxes", 40, "all", 40), OutputQuality("scores", 22.5, "all", 30)),
    task=TaskScore("top-1", 1.0, 0.99, 100),
)


def test_limits_that_are_met_exactly_pass():
    options = Gates(min_sqnr=22.5, max_drop=1, min_speedup=1.5, max_size=1000)
    result = apply_gates(MEASURED, options)
    assert (result.status, result.output) == ("ok", "m.int8.onnx")
    assert [gate.passed for gate in result.gates] == [True] * 4


@pytest.mark.parametrize(
    ("options", "name", "margin"),
    [
        (Gates(min_sqnr=25), "min-sqnr", "'scores' has 22.5 dB, 2.5 dB below"),
        (Gates(max_drop=0.25), "max-drop", "0.75 points over"),
        (Gates(min_speedup=1.7), "min-speedup", "1.40x to 1.60x), 0.20x below"),
        (Gates(max_size=999), "max-size", "1 over"),
    ],
)
def test_a_miss_says_by_how_much_and_has_no_output(options, name, margin):
    result = apply_gates(MEASURED, options)
    (gate,) = result.gates
    assert (result.status, result.exit_code, result.output) == ("gate_missed", 1, None)
    assert (gate.name, gate.passed) == (name, False)
    assert margin in gate.message


def test_speed_is_judged_on_the_median_and_a_close_call_says_so():
    under, over = (apply_gates(MEASURED, Gates(min_speedup=x)).gates[0] for x in (1.55, 1.45))
    assert (under.passed, over.passed) == (False, True)
    assert "noise" in under.message and "noise" in over.message


@pytest.mark.parametrize(("warnings", "status"), [((), "ok"), (("slow",), "gate_missed")])
def test_strict_turns_any_warning_into_a_missed_gate(warnings, status):
    result = apply_gates(dataclasses.replace(MEASURED, warnings=warnings), Gates(strict=True))
    assert (result.status, result.gates[0].name) == (status, "strict")


def test_a_figure_that_is_not_a_number_misses():
    outputs = (*MEASURED.outputs, OutputQuality("broken", math.nan, "all", math.nan))
    result = dataclasses.replace(MEASURED, outputs=outputs, task=TaskScore("t", 1, math.nan, 9))
    gates = apply_gates(result, Gates(min_sqnr=1, max_drop=50)).gates
    assert [gate.passed for gate in gates] == [False, False]


@pytest.mark.parametrize(
    ("missing", "options"),
    [
        ({"outputs": ()}, Gates(min_sqnr=1)),
        ({"data": dataclasses.replace(MEASURED.data, synthetic=True)}, Gates(min_sqnr=1)),
        ({"task": None}, Gates(max_drop=0)),
        ({"speed": None}, Gates(min_speedup=1)),
    ],
)
def test_a_gate_with_no_figure_is_an_error(missing, options):
    with pytest.raises(InputError, match="cannot be checked"):
        apply_gates(dataclasses.replace(MEASURED, **missing), options)
