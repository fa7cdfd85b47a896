import itertools

import numpy as np
import pytest

from quantize_cli.runtime.session import Machine
from quantize_cli.runtime.timing import speed_of, time_interleaved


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
    assert (speed.low, speed.speedup, speed.high) == pytest.approx((2, 2, 2))
