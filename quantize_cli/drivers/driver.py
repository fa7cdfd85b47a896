"""What every driver offers. A kind of driver is a subclass with `answer` and `calls`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from quantize_cli.drivers.answers import as_arrays
from quantize_cli.drivers.tapping import Pass
from quantize_cli.errors import InputError
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Machine, Optimize, RunError, Session, worker_session
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track


@dataclass(frozen=True)
class Driver(ABC):
    machine: Machine
    unread: frozenset[str] = frozenset()
    """Outputs that `answers` leaves out."""

    @abstractmethod
    def answer(self, session: Session, sample: Feed) -> Feed:
        """Make the calls that one sample needs, and return what the user's program would read."""

    @abstractmethod
    def calls(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        """The feeds that the float model gets on these samples, which are the calibration data."""

    def length(self, sample: Feed) -> int:
        """How many calls the sample takes."""
        return 1

    def load(self, model: ir.Model | Path, optimize: Optimize = "all") -> Callable[[Feed], Feed]:
        """A function that answers one sample on all cores, as the model would in service."""
        return partial(self.answer, Session(model, self.machine, optimize))

    def answers(
        self,
        model: ir.Model | Path,
        samples: Sequence[Feed],
        optimize: Optimize = "all",
        label: str | None = None,
    ) -> Iterator[Feed]:
        """In order, with the samples side by side on the cores. A label shows progress.

        A model in memory gets the same random numbers as every other, so that they can be compared.
        """
        session = worker_session(_repeatable(model), self.machine, optimize)

        def work(index: int) -> Feed:
            answer = self.answer(session, samples[index])
            return as_arrays({name: y for name, y in answer.items() if name not in self.unread})

        found = ordered_map(work, range(len(samples)), self.machine.threads)
        return iter(found if label is None else track(found, label, len(samples)))

    def tapping(
        self,
        model: ir.Model,
        samples: Sequence[Feed],
        label: str,
        batch_size: int = 1,
        optimize: Optimize = "all",
    ) -> Pass:
        """A way to read inner tensors on these samples, in this model or a rewrite of it."""
        return Pass(self.calls(model, samples), self.machine, label, batch_size, optimize)


def _repeatable(model: ir.Model | Path) -> ir.Model | Path:
    return model if isinstance(model, Path) else with_fixed_draws(model)


def unusable_sample(error: RunError) -> InputError:
    return InputError(
        f"the float model fails on a sample: {error} "
        "Check that the data has the shapes and value ranges that the model takes."
    )
