"""Runs a command and measures its wall time and peak memory.

A child's peak memory starts from its parent's, so the command is started by this small script and
not by the benchmark, which holds models.
"""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TIME_LIMIT_S = 900


def measure(command: Sequence[object], log: Path) -> dict[str, Any]:
    """Seconds and peak megabytes, with an `error` when the command failed."""
    launcher = [sys.executable, "-I", __file__, str(log), *map(str, command)]
    done = subprocess.run(
        launcher, stdout=subprocess.PIPE, check=True, cwd=Path(__file__).parents[1]
    )
    return dict(json.loads(done.stdout))


def _run(log: Path, command: list[str]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    start = time.perf_counter()
    with log.open("w") as file:
        try:
            code = subprocess.call(command, stdout=file, stderr=file, timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            code, record["error"] = 0, f"stopped after {TIME_LIMIT_S} s"
    record["seconds"] = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    record["peak_mb"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e6
    if code:
        lines = log.read_text(errors="replace").strip().split("\n")
        # After a missed gate, a summary follows the reason.
        reason = next((line for line in lines if line.startswith("error:")), lines[-1])
        record["error"] = f"exit {code}: {reason}"
    return record


if __name__ == "__main__":
    print(json.dumps(_run(Path(sys.argv[1]), sys.argv[2:])))
