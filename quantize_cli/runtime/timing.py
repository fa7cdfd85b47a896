"""Interleaved timing, so that a noisy machine slows every model alike."""

import math
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from quantize_cli.numerics.tensors import Array
from quantize_cli.result import Speed
from quantize_cli.runtime.session import Machine

_LEAST_ROUNDS = 7  # With fewer, even the extremes are barely a 95% interval.
_MOST_ROUNDS = 200  # More narrow the interval little.
_TURN_SECONDS = 0.01  # Lets a small model warm the caches, as it would in service.


def time_interleaved(runs: Sequence[Callable[[], object]], seconds: float) -> Array:
    """Seconds for each run, as [rounds, runs]."""
    repeats = math.ceil(_TURN_SECONDS / max(_turn(run, 1) for run in runs))
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _LEAST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline
    ):
        rounds.append([_turn(run, repeats) for run in runs])
    return np.array(rounds)


def speeds_against_first(
    jobs: Sequence[Callable[[], Mapping[str, float]]], seconds: float, machine: Machine
) -> list[Speed]:
    """Of each later job. A job returns the seconds of its phases, which are compared too."""
    logs: list[list[Mapping[str, float]]] = [[] for _ in jobs]

    def logged(index: int) -> None:
        logs[index].append(jobs[index]())

    times = time_interleaved([partial(logged, index) for index in range(len(jobs))], seconds)

    def phase(index: int, name: str) -> Array:
        runs = np.array([entry[name] for entry in logs[index][1:]])  # The first only warms up.
        return np.asarray(np.median(runs.reshape(len(times), -1), axis=1))

    return [
        replace(
            speed_of(times[:, 0], times[:, index], machine),
            phases={n: speed_of(phase(0, n), phase(index, n), machine) for n in logs[0][0]},
        )
        for index in range(1, len(jobs))
    ]


def _turn(run: Callable[[], object], repeats: int) -> float:
    return float(np.median(timeit.repeat(run, number=1, repeat=repeats)))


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
        low=float(ratios[outside]),
        high=float(ratios[-1 - outside]),
        rounds=count,
        threads=machine.threads,
        provider=machine.provider,
    )
