"""The limits that a user sets on a result. One that cannot be measured is an error, not a pass."""

import dataclasses
from functools import partial

from quantize_cli.errors import InputError
from quantize_cli.recipe.options import Gates
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.recipe.task_names import TASK_NAMES
from quantize_cli.result import Gate, Result
from quantize_cli.verify.check import Check
from quantize_cli.verify.stand_in import is_target

_ON_ACCURACY = ("min-sqnr", "min-agreement", "max-drop")
_NO_REAL_DATA = (
    "--min-sqnr cannot be checked: accuracy on made-up inputs says nothing about real ones. "
    "Give real samples with --data, or drop the gate."
)
_NO_TASK_SCORE = (
    "--max-drop cannot be checked without a task score. "
    "Give --eval-data with --labels or --metric, or gate on --min-sqnr instead."
)
_NO_SPEED = (
    "--min-speedup cannot be checked: a speed measured here says nothing about --target {target}. "
    "Run this where the model will run, or drop the gate."
)


def check_agreement(check: Check) -> None:
    if check.gates.min_agreement is None or check.task is not None:
        return
    if check.samples.synthetic:
        raise InputError(_NO_REAL_DATA.replace("--min-sqnr", "--min-agreement"))
    flags = check.likely_flags() or f"--task with one of {', '.join(TASK_NAMES)}"
    raise InputError(
        f"{check.source.label}: --min-agreement needs a task, to read the model's answers. "
        f"Give {flags}, or gate on --min-sqnr instead."
    )


def check_measurable(check: Check, recipe: Recipe) -> None:
    """Refuse, before any work, a gate or a search that will have no figure."""
    gates, target = recipe.gates, recipe.format.target
    samples, machine = check.samples, check.driver.machine
    check_agreement(check)
    if gates.min_sqnr is not None and samples.synthetic:
        raise InputError(_NO_REAL_DATA)
    if gates.max_drop is not None and samples.metric is None:
        raise InputError(_NO_TASK_SCORE)
    if gates.min_speedup is not None and not is_target(target, machine):
        raise InputError(_NO_SPEED.format(target=target.name))
    if recipe.strategy.tune and not is_target(target, machine):
        raise InputError(
            f"--tune times the model here, which says nothing about --target {target.name}. "
            "Run it on that kind of machine, or leave it out."
        )


def apply_gates(result: Result, limits: Gates, unproven: str | None = None) -> Result:
    """The result with its gates. After a miss its status is "gate_missed" and it has no output.

    `unproven` says why its accuracy, though measured, is no evidence.
    """
    if result.status != "ok":
        return result
    checks = (
        (limits.min_sqnr, _sqnr_gate),
        (limits.min_agreement, _agreement_gate),
        (limits.max_drop, _drop_gate),
        (limits.min_speedup, _speed_gate),
        (limits.max_size, _size_gate),
        (0 if limits.strict else None, _strict_gate),
    )
    gates = tuple(check(result, limit) for limit, check in checks if limit is not None)
    if unproven:
        void = partial(dataclasses.replace, passed=False, message=f"{unproven}: no evidence")
        gates = tuple(void(gate) if gate.name in _ON_ACCURACY else gate for gate in gates)
    if all(gate.passed for gate in gates):
        return dataclasses.replace(result, gates=gates)
    return dataclasses.replace(result, gates=gates, status="gate_missed", output=None)


def _sqnr_gate(result: Result, limit: float) -> Gate:
    if not result.outputs or (result.data is not None and result.data.synthetic):
        raise InputError(_NO_REAL_DATA)
    worst = min(result.outputs, key=lambda output: output.rank)
    if empty := next((output for output in result.outputs if output.no_evidence), None):
        message = f"output '{empty.name}' is {empty.no_evidence} on every sample: no evidence"
        return Gate("min-sqnr", limit, empty.sqnr_db, False, message)
    passed = all(output.sqnr_db >= limit for output in result.outputs)
    message = (
        f"output '{worst.name}' has {worst.sqnr_db:.1f} dB, {abs(worst.sqnr_db - limit):.3g} dB "
        f"{'above' if passed else 'below'} the limit of {limit:g} dB"
    )
    return Gate("min-sqnr", limit, worst.sqnr_db, passed, message)


def _agreement_gate(result: Result, limit: float) -> Gate:
    found = result.agreement
    assert found is not None, "a run with no task is refused before it starts"
    if not found.count:
        message = f"the float model gives no {found.unit} on any sample: no evidence"
        return Gate("min-agreement", limit, found.percent, False, message)
    passed = round(found.percent, 9) >= limit
    message = (
        f"{found.percent:.2f}% on {found.count:,} {found.unit}, {abs(found.percent - limit):.2f} "
        f"points {'above' if passed else 'below'} the limit of {limit:g}%"
    )
    return Gate("min-agreement", limit, found.percent, passed, message)


def _drop_gate(result: Result, limit: float) -> Gate:
    task = result.task
    if task is None:
        raise InputError(_NO_TASK_SCORE)
    # 99 right of 100 is a drop of exactly 1%, though in binary it comes out a hair over.
    drop = round(task.drop_percent, 9)
    passed = drop <= limit
    message = (
        f"{task.name} went from {task.float_score:.4g} to {task.quantized_score:.4g}, a drop of "
        f"{drop:.2f}%, {abs(drop - limit):.2f} points {'under' if passed else 'over'} "
        f"the limit of {limit:g}%"
    )
    return Gate("max-drop", limit, drop, passed, message)


def _speed_gate(result: Result, limit: float) -> Gate:
    speed = result.speed
    if speed is None:
        raise InputError(_NO_SPEED.format(target=result.target))
    passed = speed.speedup >= limit
    message = (
        f"the speed-up is {speed.speedup:.2f}x (95% interval {speed.low:.2f}x to "
        f"{speed.high:.2f}x), {abs(speed.speedup - limit):.2f}x "
        f"{'above' if passed else 'below'} the limit of {limit:g}x"
    )
    if speed.low < limit <= speed.high:
        message += ", which is within the timing noise"
    return Gate("min-speedup", limit, speed.speedup, passed, message)


def _size_gate(result: Result, limit: float) -> Gate:
    assert result.size is not None, "every finished run has a size"
    size = result.size.quantized_bytes
    passed = size <= limit
    message = (
        f"the model takes {size:,} bytes, {abs(size - limit):,.0f} "
        f"{'under' if passed else 'over'} the limit of {limit:,.0f}"
    )
    return Gate("max-size", limit, size, passed, message)


def _strict_gate(result: Result, limit: float) -> Gate:
    count = len(result.warnings)
    message = "there is 1 warning" if count == 1 else f"there are {count or 'no'} warnings"
    return Gate("strict", limit, count, count <= limit, message)
