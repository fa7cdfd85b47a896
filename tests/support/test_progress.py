import pytest

from quantize_cli.cli.console import Console
from quantize_cli.support.progress import track


@pytest.fixture
def work(monkeypatch):
    """Runs a tracked step whose items each take this long on a fake clock."""
    now = [0.0]
    monkeypatch.setattr("quantize_cli.support.progress.monotonic", lambda: now[0])

    def step(label, count, seconds):
        for _ in track(iter(range(count)), label, count):
            now[0] += seconds

    return step


@pytest.mark.parametrize("verbose", [False, True])
def test_a_long_step_tells_the_time_left_every_half_minute(work, capsys, verbose):
    with Console(verbose=verbose).working():
        work("calibrating", 150, 1)
    out, err = capsys.readouterr()
    assert not out
    assert [line for line in err.splitlines() if not line.startswith("[")] == [
        "calibrating: 30 of 150, about 2 min left",
        "calibrating: 60 of 150, about 2 min left",
        "calibrating: 90 of 150, about 60 s left",
        "calibrating: 120 of 150, about 30 s left",
        "calibrating: 150 of 150",
    ]


def test_a_short_run_a_quiet_one_and_the_api_say_nothing(work, capsys):
    with Console().working():
        work("calibrating", 29, 1)
    with Console(quiet=True).working():
        work("calibrating", 100, 1)
    work("calibrating", 100, 1)
    assert capsys.readouterr() == ("", "")


def test_short_steps_add_up_even_across_the_models_of_a_batch(work, capsys):
    console = Console()
    for number in range(9):
        with console.working():
            work(f"step {number}", 8, 1)
    assert capsys.readouterr().err.splitlines() == [
        "step 3: 6 of 8, about 2 s left",
        "step 7: 4 of 8, about 4 s left",
    ]


def test_nested_steps_tell_of_the_outermost(work, capsys):
    with Console().working():
        for _ in track(range(2), "tuning"):
            work("rounding", 40, 1)
    assert capsys.readouterr().err.splitlines() == [
        "tuning: 0 of 2",
        "tuning: 1 of 2, about 60 s left",
    ]


def test_a_step_that_was_left_early_is_forgotten(work, capsys):
    with Console().working():
        for _ in track(range(2), "tuning"):
            break
        work("checking", 1, 30)
    assert capsys.readouterr().err == "checking: 1 of 1\n"
