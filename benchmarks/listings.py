"""The benchmarks that have a command of their own, as rows of the page's suites."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.trial import slug
from benchmarks.workspace import ROOT, Record, Workspace, source_digest


@dataclass(frozen=True)
class Listing:
    """Runs `python -m benchmarks.MODULE WORDS`, which prints a line of JSON for each file."""

    module: str
    words: str = ""
    folders: tuple[str, ...] = ()
    """Those of the workspace's that the command takes."""
    model = ""
    name = "ours"
    last = True

    @property
    def title(self) -> str:
        return f"{self.module} {self.words}".strip()

    def measure(self, space: Workspace) -> Record:
        folder = space.results / "listings" / slug(self.title)
        return space.stage("build", folder, source_digest(), lambda: self._run(space))

    def _run(self, space: Workspace) -> Record:
        places = (word for name in self.folders for word in (f"--{name}", getattr(space, name)))
        command = [sys.executable, "-m", f"benchmarks.{self.module}", *self.words.split(), *places]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        if done.returncode:
            return {"error": done.stderr.strip().rpartition("\n")[2]}
        return {"lines": merged(done.stdout)}


def merged(printed: str) -> list[Record]:
    """One record for each file, however many lines speak of it."""
    found: dict[object, Record] = {}
    for place, line in enumerate(printed.splitlines()):
        if line.startswith("{"):
            record = dict(_flat(json.loads(line)))
            found.setdefault(record.get("file", place), {}).update(record)
    return list(found.values())


def _flat(record: Record) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from ((f"{key} {inner}", x) for inner, x in value.items())
        else:
            yield key, value
