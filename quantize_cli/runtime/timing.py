"""Interleaved timing, so that a noisy machine slows every model alike."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from quantize_cli.numerics.tensors import Array
from quantize_cli.result import Speed
from quantize_cli.runtime.session import CPU, Machine

Job: TypeAlias = Callable[[], Mapping[str, float]]
"""It returns the seconds of its phases, if it has any. Those under "" replace the clock's."""

_LEAST_ROUNDS = 7  # With fewer, even the extremes are barely a 95% interval.
_MOST_ROUNDS = 200  # More narrow the interval little.
_TURN_SECONDS = 0.01  # Lets a small model warm the caches, as it would in service.
_BUSY_TURN_SECONDS = 0.2  # Many time slices, so that a short call cannot slip between two.
_OWN_SHARE = 0.85  # Of the time, for which the timing thread runs on an idle machine.
_REPEATS_TO = 1.1  # On a shared host, a speed-up drifts by this over minutes. No round shows it.


def time_interleaved(runs: Sequence[Callable[[], object]], seconds: float) -> Array:
    """Seconds for each run, as [rounds, runs]."""

    def job(run: Callable[[], object]) -> Mapping[str, float]:
        run()
        return {}

    return _rounds([partial(job, run) for run in runs], seconds, _TURN_SECONDS)[""]


def speeds_against_first(
    jobs_on: Callable[[Machine], Sequence[Job]], seconds: float, machine: Machine
) -> list[Speed]:
    """Of each later job. Beside busy programs, threads wait for each other, so one is used."""
    jobs, asked = jobs_on(machine), machine.threads
    started, used = time.perf_counter(), time.thread_time()
    times = _rounds(jobs, seconds, _TURN_SECONDS)
    share = (time.thread_time() - used) / (time.perf_counter() - started)
    if busy := share < _OWN_SHARE and machine.provider == CPU:
        if machine.threads > 1:
            del jobs
            jobs = jobs_on(machine := replace(machine, threads=1))
        times = _rounds(jobs, seconds, _BUSY_TURN_SECONDS)
    speeds = (
        {
            name: replace(speed_of(x[:, 0], x[:, index], machine), busy=busy, threads_asked=asked)
            for name, x in times.items()
        }
        for index in range(1, len(jobs))
    )
    return [replace(phases.pop(""), phases=phases) for phases in speeds]


def _rounds(jobs: Sequence[Job], seconds: float, turn: float) -> dict[str, Array]:
    """For each phase, and under "" for the whole: its seconds, as [rounds, jobs]."""
    for job in jobs:
        job()
    rounds: list[list[dict[str, float]]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _LEAST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline
    ):
        rounds.append([_turn(job, turn) for job in jobs])
    return {name: np.array([[x[name] for x in turns] for turns in rounds]) for name in rounds[0][0]}


def _turn(job: Job, seconds: float) -> dict[str, float]:
    """Means over the same stretch of time for every job, so that waiting is shared out evenly."""
    started = time.perf_counter()
    calls = [job()]
    while (elapsed := time.perf_counter() - started) < seconds:
        calls.append(job())
    phases = {name: sum(call[name] for call in calls) / len(calls) for name in calls[0]}
    return {"": elapsed / len(calls)} | phases


def speed_of(before: Array, after: Array, machine: Machine) -> Speed:
    """The median of each round's ratio, with the sign test's 95% interval around it."""
    ratios = np.sort(before / after)
    count = len(ratios)
    outside = max(0, math.floor((count - 1.96 * math.sqrt(count)) / 2))
    float_ms, speedup = 1000 * float(np.median(before)), float(np.median(ratios))
    return Speed(
        float_ms=float_ms,
        # Its own median may come from a moment of another load, and then belie the ratio.
        quantized_ms=float_ms / speedup,
        speedup=speedup,
        low=float(ratios[outside]) / _REPEATS_TO,
        high=float(ratios[-1 - outside]) * _REPEATS_TO,
        rounds=count,
        threads=machine.threads,
        provider=machine.provider,
    )
