"""What every task offers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from quantize_cli.data.preprocess.configs import named_architecture
from quantize_cli.data.preprocess.embedder import Embedder
from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.drivers.many_calls import Loop
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks.labels.metrics import class_scoring

Item = TypeVar("Item")


@dataclass(frozen=True)
class TaskSetup:
    """What is known of the model, besides its answers."""

    independent: frozenset[str] = frozenset()
    """Outputs that quantization cannot change."""
    selected: frozenset[str] = frozenset()
    """Outputs whose rows come in an order that near ties can change."""
    suppressed: frozenset[str] = frozenset()
    """Outputs that follow a NonMaxSuppression."""
    sigmoids: frozenset[str] = frozenset()
    """Outputs that a Sigmoid gives."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    """Hugging Face's `config.json`."""
    embedder: Embedder = field(default_factory=Embedder)
    has_towers: bool = False
    """Whether it takes both pictures and texts, and gives each a vector of its own."""
    alphabet: Callable[[], Sequence[str]] = tuple
    decode: str | Callable[[Feed, Feed], Any] | None = None
    """A layout's name, or the user's function of a picture's outputs and inputs."""
    bgr: bool = False
    streams: bool = False
    """Whether each answer is a whole sequence, as [1, time, width]."""
    loop: Loop | None = None
    """The kind of job, if it has many calls. What it writes is the answer's `text`."""
    writes_text: bool = False

    def architecture(self, *endings: str) -> str | None:
        return named_architecture(self.config, *endings)

    def ultralytics(self, task: str) -> str | None:
        is_theirs = "ultralytics" in self.metadata.get("author", "").lower()
        found = is_theirs and self.metadata.get("task") == task
        return f"its Ultralytics metadata names the task {task}" if found else None


class Tally(NamedTuple):
    """How two answers compare. Each part adds up over answers."""

    units: float
    """How many of the task's unit there are in the float model's answer."""
    agreed: float
    loss: float
    """Smooth, and about the square of the error, so that the losses of two layers add."""
    weight: float
    """What the loss is a share of."""
    extra: Array = np.zeros(0)


class Task(ABC, Generic[Item]):
    """Reads a model's answers as its user would. An item is the answer to one row of a batch."""

    measure: ClassVar[str]
    unit: ClassVar[str]
    """What the verdict rests on, in the plural."""
    floor: float
    """The agreement in percent that keeps about 99% of the labelled score."""
    ample_db: float = math.inf
    """A closeness at which a search stops short of the default floor, as the rest is chance."""
    enough: ClassVar[int] = 30
    """With fewer units, a run warns that it cannot decide."""
    counted: ClassVar[bool] = True
    """Whether each unit agrees or not, so that even a perfect count leaves a doubt."""
    small_items: ClassVar[bool] = True
    """Whether all the float model's items may stay in memory."""
    fixed_shapes: ClassVar[bool] = True
    relates: ClassVar[bool] = False
    """Whether an item is complete only `among` the others."""
    has_margins: ClassVar[bool] = False
    """Whether twice the error in its outputs changes twice as many of its answers."""
    in_lists: ClassVar[bool] = False
    """Whether the samples of one query must be drawn together."""
    needs_labels: ClassVar[bool] = True
    reads_features: ClassVar[bool] = False
    reads_text: ClassVar[bool] = False
    """Whether its agreement is that of what a loop writes by itself."""

    outputs: tuple[str, ...]
    """Those that it reads."""
    detail: str = ""
    """How it reads them, where it had a choice."""

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        """Given one sample and its answer. Raises InputError if the outputs are not this task's."""
        self.setup = setup

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        """What leaves no doubt that this is the model's task."""
        return None

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        """The flags to name to a user who gave none, if the outputs look like this task's."""
        return None

    @abstractmethod
    def read(self, answer: Feed, feed: Feed) -> Sequence[Item]: ...

    @abstractmethod
    def tally(self, exact: Item, found: Item) -> Tally: ...

    @abstractmethod
    def panel(self, item: Item, other: Item, feed: Feed) -> Panel:
        """One side of a comparison in the HTML report. `feed` is that of the item's row alone."""

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """The score against the pool's labels, if it has any. By default, top-1 on classes."""
        return class_scoring(pool, context)

    def among(self, items: Sequence[Item]) -> Sequence[Item]:
        """One model's items, each with what it has only beside the others, such as its rivals."""
        return items

    def tallies(self, pairs: Iterable[tuple[Item, Item]]) -> list[Tally]:
        return [self.tally(exact, found) for exact, found in pairs]

    def share(self, total: Tally) -> float:
        """The agreement, from 0 to 1, of a tally whose count is not 0."""
        return max(total.agreed / total.units, 0)

    def forecast(self, total: Tally) -> Callable[[Tally], float]:
        """The best way to tell, from tallies like these, the agreement on further samples."""
        return self.share

    def is_sensitive(self, exact: Tally) -> bool:
        """Whether answers like the float model's, with this tally, can change by small errors."""
        return True

    def figures(self, total: Tally) -> dict[str, float]:
        """Other measures of the agreement."""
        return {}

    def first_output(self, answer: Feed, fits: Callable[[Array], bool], expected: str) -> str:
        """The first that fits, and of those one named `logits` before any other."""
        names = [name for name, values in answer.items() if fits(values)]
        if not names:
            raise wrong_outputs(f"--task {self.name}", expected, answer)
        return "logits" if "logits" in names else names[0]


def total_of(tallies: Sequence[Tally]) -> Tally:
    return Tally(*(np.sum(part, axis=0) for part in zip(*tallies, strict=True)))


def wrong_outputs(flag: str, expected: str, answer: Feed, remedy: str = "") -> InputError:
    shapes = [f"{name} ({'x'.join(map(str, y.shape)) or 'scalar'})" for name, y in answer.items()]
    return InputError(
        f"{flag} expects {expected}, but the model gives {', '.join(shapes[:8])}. "
        + (remedy or "Choose the task that fits, or --task signal.")
    )


def row_of_batch(arrays: Feed, row: int, rows: int) -> Feed:
    """As a batch of one. An array with no batch axis serves every row."""
    return {
        name: x[row : row + 1] if rows > 1 and x.shape[:1] == (rows,) else x
        for name, x in arrays.items()
    }
