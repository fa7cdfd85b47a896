import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from quantize_cli.runtime.session import Machine
from quantize_cli.runtime.timing import speed_of, speeds_against_first, time_interleaved


def test_sessions_take_turns():
    calls = []

    class Recorder:
        def __call__(self):
            calls.append(self)

    first, second = Recorder(), Recorder()
    times = time_interleaved([first, second], seconds=0)
    changes = sum(a is not b for a, b in itertools.pairwise(calls))
    assert times.shape[1] == 2
    assert changes >= 2 * len(times) >= 14


def test_load_that_hits_both_models_and_a_few_stalls_leave_the_speed_up_alone():
    load = np.random.default_rng(0).uniform(1, 3, 31)
    after = load / 2
    after[:3] *= 20
    speed = speed_of(load, after, Machine())
    assert (speed.low, speed.speedup, speed.high) == pytest.approx((2 / 1.1, 2, 2 * 1.1))


def test_beside_busy_programs_a_short_call_gains_nothing_by_slipping_between_them(monkeypatch):
    """On a made-up clock, by which the process gets 3 ms of every 12."""
    used = [0.0]

    def job(seconds):
        def call():
            used[0] += seconds
            return {}

        return call

    clock = SimpleNamespace(
        thread_time=lambda: used[0], perf_counter=lambda: used[0] + 0.009 * (used[0] // 0.003)
    )
    monkeypatch.setattr("quantize_cli.runtime.timing.time", clock)
    monkeypatch.setattr("quantize_cli.runtime.timing._BUSY_TURN_SECONDS", 0.2)
    (speed,) = speeds_against_first(lambda _: [job(0.0051), job(0.0017)], 1, Machine(threads=4))
    assert (speed.busy, speed.threads, speed.threads_asked) == (True, 1, 4)
    assert speed.speedup == pytest.approx(3, rel=0.05)
