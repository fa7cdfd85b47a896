"""The limits that a user sets on a result. One that cannot be measured is an error, not a pass."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from quantize_cli.recipe.options import Gates
from quantize_cli.result import Gate, Result
from quantize_cli.tasks.judge import worst_sqnr
from quantize_cli.verdict.intervals import Estimate
from quantize_cli.verdict.requirement import Requirement

ON_ACCURACY = ("min-sqnr", "min-agreement", "max-drop")
_HALF = ". When quantizing, half of the labelled samples are checked"


class _Figure(NamedTuple):
    found: Estimate
    subject: str
    """The start of a sentence that the figure completes."""
    unit: str
    digits: int = 2
    void: str | None = None
    """Why the figure is no evidence."""

    def shown(self, number: float) -> str:
        return f"{number:,.{self.digits}f}{self.unit}"


def apply_gates(result: Result, limits: Gates, unproven: str | None = None) -> Result:
    """Unless every gate is met, the status is "gate_missed" and there is no output.

    `unproven` says why the accuracy, though measured, is no evidence.
    """
    if result.data is not None and not result.data.held_out:
        unproven = unproven or "no sample was held out of calibration, which takes 4 distinct ones"
    gates = tuple(judged(result, x, unproven) for x in requirements_of(limits))
    if all(gate.passed for gate in gates):
        return replace(result, gates=gates)
    return replace(result, gates=gates, status="gate_missed", output=None)


def excess_of(result: Result) -> float:
    """How many times too much harm a check found, where less of it would meet the limits.

    A gate needs all of its interval. A floor is not slowed down for more than is sure.
    """
    shares = [0.0]
    for gate in filter(None, (*result.gates, result.floor if result.next_step else None)):
        wanted, is_floor = Requirement(gate.name, gate.limit), gate is result.floor
        end = (min if is_floor else max)(map(wanted.fault, (gate.low, gate.high)))
        share = end / max(wanted.fault(gate.limit), 1e-30)
        if gate.name not in ON_ACCURACY or not math.isfinite(share + gate.measured):
            continue
        # A count on too few samples stays undecided, however exact the model.
        if not wanted.allows(gate.measured) or (gate.name == "min-sqnr" and not is_floor):
            shares.append(max(share, 1.01 * is_floor))
    return max(shares) ** 2


def requirements_of(limits: Gates) -> Iterator[Requirement]:
    given = vars(limits) | {"strict": 0 if limits.strict else None}
    return (Requirement(name.replace("_", "-"), x) for name, x in given.items() if x is not None)


def judged(result: Result, wanted: Requirement, unproven: str | None = None) -> Gate:
    figure = _FIGURES[wanted.name](result)
    found, void, is_sampled = figure.found, figure.void, wanted.name in ON_ACCURACY
    if is_sampled and result.data is not None:
        found = found._replace(samples=result.data.check_samples).after(result.data.looks)
        void = void or unproven
    outcome, needed = wanted.outcome(found), None
    message = f"{figure.subject} {figure.shown(found.value)}"
    if found.low < found.high and math.isfinite(found.high - found.low):
        message += f" ({figure.shown(found.low)} to {figure.shown(found.high)})"
    limit = f"the limit of {wanted.limit:,.10g}{figure.unit}"
    if void and (outcome != "missed" or not is_sampled or math.isnan(found.value)):
        outcome, message = "undecided", f"{void}: no evidence"
    elif outcome == "undecided":
        needed = wanted.needed(found) if is_sampled else None
        more = (
            f"About {needed:,} checked samples would decide"
            if needed
            else "It lies too near the limit to tell"
        )
        more = (
            f"{more}, and there are {found.samples:,}" + _HALF * (wanted.name == "max-drop")
            if is_sampled
            else "Time it on an idle machine"
        )
        message += f", which may lie on either side of {limit}. {more}"
    else:
        side = "over" if found.value > wanted.limit else "under"
        message += f", {'at' if math.isclose(found.value, wanted.limit) else side} {limit}"
    sure = max(found.low, found.high, key=wanted.fault)
    if outcome != "met" and not void and math.isfinite(sure) and wanted.name != "strict":
        step = 10.0**-figure.digits
        nearest = (math.floor if wanted.name.startswith("min") else math.ceil)(sure / step) * step
        message += f". The nearest limit that it meets is {figure.shown(nearest)}"
    ends = outcome, found.low, found.high, needed
    return Gate(wanted.name, wanted.limit, found.value, outcome == "met", message, *ends)


def _sqnr(result: Result) -> _Figure:
    worst = min(result.outputs, key=lambda output: output.rank)
    empty = (
        f"output '{x.name}' is {x.no_evidence} on every sample"
        for x in result.outputs
        if x.no_evidence
    )
    found = worst_sqnr(result.outputs, 0)._replace(value=worst.sqnr_db)
    return _Figure(found, f"output '{worst.name}' has", " dB", 1, next(empty, None))


def _agreement(result: Result) -> _Figure:
    x = result.agreement
    assert x is not None, "a run with no task is refused before it starts"
    void = None if x.count else f"the float model gives no {x.unit} on any sample"
    subject = f"the agreement on {x.count:,} {x.unit} is"
    return _Figure(Estimate(x.percent, x.low, x.high), subject, "%", void=void)


def _drop(result: Result) -> _Figure:
    x = result.task
    assert x is not None, "a run with no score is refused before it starts"
    subject = f"{x.name} went from {x.float_score:.4g} to {x.quantized_score:.4g}, a drop of"
    return _Figure(Estimate(x.drop_percent, x.low, x.high), subject, "%")


def _speedup(result: Result) -> _Figure:
    x = result.speed
    assert x is not None, "a run with no timing is refused before it starts"
    void = (
        "the machine was busy, so wait until it is idle or give --threads 1"
        if x.threads < x.threads_asked
        else None
    )
    return _Figure(Estimate(x.speedup, x.low, x.high), "the speed-up is", "x", void=void)


def _exactly(subject: str, figure: float, unit: str) -> _Figure:
    return _Figure(Estimate(figure, figure, figure), subject, unit, 0)


_FIGURES: Mapping[str, Callable[[Result], _Figure]] = {
    "min-sqnr": _sqnr,
    "min-agreement": _agreement,
    "max-drop": _drop,
    "min-speedup": _speedup,
    "max-size": lambda x: _exactly(
        "the model takes", x.size.quantized_bytes if x.size else math.nan, " bytes"
    ),
    "strict": lambda x: _exactly("the number of warnings is", len(x.warnings), ""),
}
