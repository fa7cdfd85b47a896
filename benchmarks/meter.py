"""Runs a command and measures its wall time and peak memory.

A child's peak memory starts from its parent's, so the command is started by this small script and
not by the benchmark, which holds models.
"""

import contextlib
import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TIME_LIMIT_S = 900
_LOOK_S = 0.05


def measure(command: Sequence[object], log: Path, limit_s: int = TIME_LIMIT_S) -> dict[str, Any]:
    """Seconds and peak megabytes, with an `error` when the command failed."""
    launcher = [sys.executable, "-I", __file__, str(log), str(limit_s), *map(str, command)]
    done = subprocess.run(
        launcher, stdout=subprocess.PIPE, check=True, cwd=Path(__file__).parents[1]
    )
    return dict(json.loads(done.stdout))


def _unbacked_mb(pid: int | str) -> float:
    """What a process and its children hold that no file backs. Only Linux tells."""
    try:
        held = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return (int(held[1]) * 1024 / 1e6 if held else 0) + sum(map(_unbacked_mb, children))


def _run(log: Path, limit_s: int, command: list[str]) -> dict[str, Any]:
    record: dict[str, Any] = {"unbacked_mb": 0}
    start = time.perf_counter()
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        while (code := process.poll()) is None:
            record["unbacked_mb"] = max(record["unbacked_mb"], _unbacked_mb(process.pid))
            if time.perf_counter() - start > limit_s:
                process.kill()
                code, record["error"] = 0, f"stopped after {limit_s} s"
                break
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LOOK_S)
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
    print(json.dumps(_run(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))
