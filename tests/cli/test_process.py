"""What only a real process shows: its streams, signals, limits and neighbours."""

import contextlib
import json
import os
import pty
import resource
import signal
import termios
from pathlib import Path

import numpy as np
import onnx
import pytest

JOB = ("model.onnx", "--data", "samples.npy", "--effort", "fast")

NOISY = """
import os, numpy as np
print("on import")

def feeds():
    os.write(1, b"from C")
    return [{"x": row[None]} for row in np.load("samples.npy")]

def score(*_):
    print("scoring")
    return 1.0
"""

# The metric runs during the check, which is when the unfinished output is on the disk.
SELF_SIGNALLING = """
import glob, signal

def score(*_):
    if glob.glob(".quantize-*/*"):
        signal.raise_signal({number})
    return 1.0
"""

IN_A_FINALIZER = """
import signal, time

class Doomed:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def feeds():
    Doomed()
    while True:
        time.sleep(0.01)
"""


def default_signals():
    """A test run in the background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_the_main_job_finds_its_data_and_writes_beside_the_model(run_quantize, project, scratch):
    Path("calibration_data/model").mkdir(parents=True)
    Path("samples.npy").rename("calibration_data/model/samples.npy")
    done = run_quantize("model.onnx", "--method", "kl")
    assert done.returncode == 0, done.stderr
    assert "calibration_data/model" in done.stdout
    assert "dB" in done.stdout
    assert all(line.startswith("warning: ") for line in done.stderr.splitlines())
    assert "\x1b" not in done.stdout
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("model.int8.onnx").graph.node}
    assert sorted(os.listdir()) == ["calibration_data", "model.int8.onnx", "model.onnx"]
    assert os.listdir(scratch) == []


def test_stdout_holds_only_json_whatever_the_users_code_prints(run_quantize, project):
    Path("mine.py").write_text(NOISY)
    done = run_quantize(
        "model.onnx", "--data=mine.py:feeds", "--metric=mine.py:score", "--json", "-v"
    )
    assert json.loads(done.stdout)["results"][0]["status"] == "ok", done.stderr
    assert all(words in done.stderr for words in ("on import", "from C", "scoring"))


def test_concurrent_runs_give_the_same_bytes_whatever_the_output_options(start_quantize, project):
    common = (project / "model.onnx", "--data", project / "samples.npy")
    runs = [
        start_quantize(*common, env={"PYTHONHASHSEED": "1"}),
        start_quantize(*common, "--json", env={"PYTHONHASHSEED": "2"}),
        start_quantize(
            *("model.onnx", "--data", "samples.npy", "-o", "other.onnx", "--report", "r.html"),
            *("--threads", "1", "-q"),
            env={"PYTHONHASHSEED": "3"},
        ),
    ]
    for run in runs:
        _, stderr = run.communicate(timeout=300)
        assert run.returncode == 0, stderr
    assert Path("model.int8.onnx").read_bytes() == Path("other.onnx").read_bytes()
    assert len(os.listdir()) == 5


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_the_earlier_output_and_nothing_else(
    run_quantize, project, scratch, number, code
):
    Path("stop.py").write_text(SELF_SIGNALLING.format(number=int(number)))
    Path("model.int8.onnx").write_text("earlier")
    before = sorted(os.listdir())
    done = run_quantize(
        *JOB, "-o", "model.int8.onnx", "--metric", "stop.py:score", preexec_fn=default_signals
    )
    assert (done.returncode, done.stderr) == (code, "error: interrupted\n")
    assert Path("model.int8.onnx").read_text() == "earlier"
    assert sorted(os.listdir()) == before
    assert os.listdir(scratch) == []


def test_a_signal_that_lands_in_a_finalizer_still_stops_the_run(run_quantize, project):
    Path("stop.py").write_text(IN_A_FINALIZER)
    done = run_quantize("model.onnx", "--data", "stop.py:feeds")
    assert (done.returncode, done.stderr) == (143, "error: interrupted\n")


def test_a_full_disk_leaves_the_earlier_output_and_nothing_else(run_quantize, project, scratch):
    Path("model.int8.onnx").write_text("earlier")
    done = run_quantize(
        *JOB,
        "-o",
        "model.int8.onnx",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert done.returncode == 2
    assert "space" in done.stderr
    assert Path("model.int8.onnx").read_text() == "earlier"
    assert len(os.listdir()) == 3
    assert os.listdir(scratch) == []


@pytest.mark.parametrize(("args", "code"), [(["--help"], 0), ([*JOB, "--max-size=1KB"], 1)])
def test_a_closed_pipe_changes_neither_the_exit_code_nor_stderr(run_quantize, project, args, code):
    reader, writer = os.pipe()
    os.close(reader)
    done = run_quantize(*args, stdout=writer, env={"PYTHONUNBUFFERED": ""})
    os.close(writer)
    assert done.returncode == code
    assert "pipe" not in done.stderr.lower()


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_bars_and_colour_unless_no_color(start_quantize, project, no_color):
    np.save("samples.npy", np.load("samples.npy")[:16])
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    process = start_quantize(*JOB, stdout=terminal, stderr=terminal, env={"NO_COLOR": no_color})
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert process.wait() == 0
    assert b"%|" in shown
    assert (b"\x1b[0m" in shown) == (not no_color)
