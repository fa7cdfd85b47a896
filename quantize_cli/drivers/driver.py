"""What every driver offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Self, TypeAlias

import onnx_ir as ir

from quantize_cli.blocks.cut import is_large
from quantize_cli.blocks.run import by_blocks
from quantize_cli.drivers.answers import as_arrays
from quantize_cli.drivers.tapping import Pass
from quantize_cli.errors import InputError
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Machine, Optimize, RunError, Session, worker_session
from quantize_cli.support.lazy import evenly
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track

Opener: TypeAlias = Callable[[ir.Model | Path], Session]
Calls: TypeAlias = Mapping[str, Sequence[Feed]]
_RECORDED_CALLS = 16  # Of each sequence.
_BYTES = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT4, ir.DataType.INT4)


@dataclass(frozen=True)
class Driver(ABC):
    machine: Machine
    unread: frozenset[str] = frozenset()
    """Outputs that `answers` leaves out."""

    side_by_side: ClassVar[bool] = True
    """Whether several samples may be answered at once."""

    @abstractmethod
    def answerer(self, model: ir.Model | Path, open_session: Opener) -> Callable[[Feed], Feed]:
        """A function that makes one sample's calls, and returns what the user's program reads."""

    @abstractmethod
    def tapping(
        self,
        model: ir.Model,
        samples: Sequence[Feed],
        label: str,
        batch_size: int = 1,
        optimize: Optimize = "all",
    ) -> Pass:
        """A way to read inner tensors on these samples, in this model or a rewrite of it."""

    def calls(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        """The feeds that the float model gets on these samples. None for a job of many shapes."""
        return ()

    @abstractmethod
    def parts(self, model: ir.Model | Path) -> Mapping[str, ir.Model | Path]:
        """The files that it runs, by stem."""

    @abstractmethod
    def first_calls(self, model: ir.Model, samples: Sequence[Feed]) -> list[Calls]:
        """For each sample: what each file is fed in its first few calls."""

    @abstractmethod
    def recorded(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        """A few typical calls, under the names that the inputs have in `model`."""

    def open_alone(self, part: ir.Model | Path) -> Session:
        """On all the cores."""
        return Session(part, self.machine)

    def open(self, part: ir.Model | Path, optimize: Optimize) -> Callable[[Feed], Feed]:
        """A function that makes one call to one of `parts`."""
        opened = partial(Session, machine=self.machine, optimize=optimize)
        if isinstance(part, Path) or not is_large(part):
            return opened(part).run
        # Each block is opened for one call, which does not repay the packing of float weights.
        is_float = not any(x.dtype in _BYTES for x in part.graph.initializers.values())
        return by_blocks(part, partial(opened, packs=not is_float))

    @property
    def can_resume(self) -> bool:
        """Whether a sample is one call, so that `resumed` can answer it from any block on."""
        return False

    def resumed(self, rest: ir.Model, calls: Sequence[Feed], optimize: Optimize) -> Iterator[Feed]:
        return self.answers(rest, calls, optimize)

    def length(self, sample: Feed) -> int:
        """How many of the tapping pass's feeds the sample makes."""
        return 1

    def token_by_token(self, model: ir.Model) -> frozenset[str]:
        """The nodes that see only a token or a few in every call."""
        return frozenset()

    @property
    def steps(self) -> int:
        """How often, in a typical job, the nodes that read the prompt are called on one token."""
        return 0

    def briefly(self) -> Self:
        """For calibration and the search, which may do without a part of each answer."""
        return self

    def load(self, model: ir.Model | Path, optimize: Optimize = "all") -> Callable[[Feed], Feed]:
        """A function that answers one sample on all cores, as the model would in service."""
        return self.answerer(model, partial(Session, machine=self.machine, optimize=optimize))

    def timed(self, model: ir.Model | Path, sample: Feed) -> Callable[[], Mapping[str, float]]:
        """The job to time. It returns the seconds of its phases, if it has any."""
        answer = self.answerer(model, self.open_alone)

        def job() -> Mapping[str, float]:
            answer(sample)
            return {}

        return job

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
        answer = self.answerer(_repeatable(model), self.opener(optimize))

        def work(index: int) -> Feed:
            found = answer(samples[index])
            return as_arrays({name: y for name, y in found.items() if name not in self.unread})

        found = ordered_map(work, range(len(samples)), self.workers)
        return iter(found if label is None else track(found, label, len(samples)))

    @property
    def workers(self) -> int:
        return self.machine.threads if self.side_by_side else 1

    def opener(self, optimize: Optimize) -> Opener:
        """For a pass over many samples."""
        make = worker_session if self.side_by_side else Session
        return lambda model: make(model, self.machine, optimize)


class OneSession(Driver):
    """Runs one file, on feeds that can be listed ahead."""

    @abstractmethod
    def answer(self, session: Session, sample: Feed) -> Feed: ...

    def answerer(self, model: ir.Model | Path, open_session: Opener) -> Callable[[Feed], Feed]:
        return partial(self.answer, open_session(self.parts(model)[""]))

    def parts(self, model: ir.Model | Path) -> Mapping[str, ir.Model | Path]:
        if isinstance(model, Path) and model.is_dir():  # A folder that was just written.
            (model,) = model.rglob("*.onnx")
        return {"": model}

    def first_calls(self, model: ir.Model, samples: Sequence[Feed]) -> list[Calls]:
        # A stream's last call has a real state.
        return [{"": [self.calls(model, [sample])[-1]]} for sample in samples]

    def recorded(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        return evenly(self.calls(model, samples), _RECORDED_CALLS * len(samples))

    def tapping(
        self,
        model: ir.Model,
        samples: Sequence[Feed],
        label: str,
        batch_size: int = 1,
        optimize: Optimize = "all",
    ) -> Pass:
        return Pass(self.calls(model, samples), self.machine, label, batch_size, optimize)


def _repeatable(model: ir.Model | Path) -> ir.Model | Path:
    return model if isinstance(model, Path) else with_fixed_draws(model)


def unusable_sample(error: RunError) -> InputError:
    return InputError(
        f"the float model fails on a sample: {error} "
        "Check that the data has the shapes and value ranges that the model takes."
    )
