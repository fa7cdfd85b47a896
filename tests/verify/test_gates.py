import dataclasses
import math

import pytest

from quantize_cli.recipe.options import Gates
from quantize_cli.result import DataSummary, OutputQuality, Result, Size, Speed, TaskScore
from quantize_cli.verify.gates import apply_gates

MEASURED = Result(
    status="ok",
    model="m.onnx",
    output="m.int8.onnx",
    data=DataSummary("samples", 28, 100, held_out=True, synthetic=False),
    size=Size(4000, 1000),
    speed=Speed(3.0, 2.0, speedup=1.5, low=1.4, high=1.6, rounds=20, threads=2, provider="cpu"),
    outputs=(
        OutputQuality("boxes", 40, "all", 40, low_db=39, high_db=41),
        OutputQuality("scores", 22.5, "all", 30, low_db=21.5, high_db=23.5),
    ),
    task=TaskScore("top-1", 1.0, 0.99, 100, low=0.5, high=2),
)


def test_limits_that_the_whole_interval_meets_pass():
    options = Gates(min_sqnr=21.5, max_drop=2, min_speedup=1.4, max_size=1000)
    result = apply_gates(MEASURED, options)
    assert (result.status, result.output) == ("ok", "m.int8.onnx")
    assert [(gate.passed, gate.outcome) for gate in result.gates] == [(True, "met")] * 4


@pytest.mark.parametrize(
    ("options", "outcome", "nearest"),
    [
        (Gates(min_sqnr=25), "missed", "21.5 dB"),
        (Gates(min_sqnr=22), "undecided", "21.5 dB"),
        (Gates(max_drop=0.25), "missed", "2.00%"),
        (Gates(max_drop=1.5), "undecided", "2.00%"),
        (Gates(min_speedup=1.7), "missed", "1.40x"),
        (Gates(min_speedup=1.45), "undecided", "1.40x"),
        (Gates(max_size=999), "missed", "1,000 bytes"),
    ],
)
def test_any_other_has_no_output_and_names_the_nearest_limit(options, outcome, nearest):
    result = apply_gates(MEASURED, options)
    (gate,) = result.gates
    assert (result.status, result.exit_code, result.output) == ("gate_missed", 1, None)
    assert (gate.outcome, gate.passed) == (outcome, False)
    assert gate.message.endswith(f"The nearest limit that it meets is {nearest}")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"data": dataclasses.replace(MEASURED.data, held_out=False)}, Gates(min_sqnr=1)),
        ({"data": dataclasses.replace(MEASURED.data, looks=3)}, Gates(min_sqnr=21.5)),
        ({"speed": dataclasses.replace(MEASURED.speed, threads_asked=4)}, Gates(min_speedup=1)),
        (
            {"outputs": (OutputQuality("y", math.nan, "", 200, no_evidence="empty"),)},
            Gates(min_sqnr=1),
        ),
        ({"task": TaskScore("t", 1, math.nan, 9)}, Gates(max_drop=50)),
    ],
)
def test_a_figure_that_is_no_evidence_leaves_its_gate_undecided(change, options):
    (gate,) = apply_gates(dataclasses.replace(MEASURED, **change), options).gates
    assert (gate.outcome, gate.passed) == ("undecided", False)


@pytest.mark.parametrize(("warnings", "status"), [((), "ok"), (("slow",), "gate_missed")])
def test_strict_turns_any_warning_into_a_missed_gate(warnings, status):
    result = apply_gates(dataclasses.replace(MEASURED, warnings=warnings), Gates(strict=True))
    assert (result.status, result.gates[0].name) == (status, "strict")
