"""A search's allowance of model runs. Counting runs, not time, keeps its result repeatable."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from quantize_cli.support.progress import counter


class OutOfRuns(Exception):
    pass


@dataclass
class Budget:
    runs: int
    advance: Callable[[int], object] = lambda _: None
    spent: int = 0
    ran_out: bool = False

    def spend(self, runs: int) -> None:
        if self.spent + runs > self.runs:
            self.ran_out = True
            raise OutOfRuns
        self.spent += runs
        self.advance(runs)


@contextlib.contextmanager
def budget_of(runs: int) -> Iterator[Budget]:
    with counter("searching", runs, "run") as advance:
        yield Budget(runs, advance)
