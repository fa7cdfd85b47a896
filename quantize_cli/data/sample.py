"""What a reader is given, what it returns, and what the rest of the tool gets."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from quantize_cli.data.preprocess.geometry import Landing
from quantize_cli.drivers.many_calls import Loop
from quantize_cli.drivers.state import State
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec, hash_feed
from quantize_cli.recipe.resolve import DataOptions
from quantize_cli.support.files import read_config
from quantize_cli.support.lazy import Lazy
from quantize_cli.verdict.loudness import Loudness


class UnfedInputs(InputError):
    """The data has nothing for these inputs, which may be a stream's state."""

    def __init__(
        self, message: str, names: Iterable[str] = (), states: Sequence[State] = ()
    ) -> None:
        super().__init__(message)
        self.names = frozenset(names)
        self.states = tuple(states)  # Where the reader knows them.


class FeedReader(Protocol):
    """The shape of onnxruntime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, Any] | None: ...


DataSource: TypeAlias = (
    str
    | os.PathLike[str]
    | Array
    | Mapping[str, Any]
    | Iterable[Any]
    | FeedReader
    | Callable[[], Any]
)
"""A path, several paths, stacked arrays, an iterable of feeds, or a function that gives one."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One feed that has not been read yet."""

    where: str
    """Its place, for messages."""
    read: Callable[[], Feed]
    digest: Callable[[], str] | None = None
    """A content hash, where there is a cheaper one than that of the feed."""
    file: Path | None = None
    """The file by which its label can be found."""
    cells: Mapping[str, str] | None = None
    """The table row that it came from."""
    rows: int = 1
    """How many labels it takes."""
    parts: tuple[Sample, ...] = ()
    """The samples that were joined to fill a fixed batch."""
    landing: Callable[[], Landing] | None = None
    """For a picture: where it lies in the model's input."""
    excerpt: Callable[[Path], Array] | None = None
    """For a sound: the same stretch of another file, at the model's rate."""
    origin: str | None = None
    """The document, recording or query of which it is one part."""

    texts: tuple[str, ...] = ()
    """Those that were tokenized for it."""
    genre: str | None = None
    """For a text that the model wrote itself: its kind."""

    def cell(self, names: Sequence[str]) -> str | None:
        """In the first of these columns that its row has."""
        cells = {column_key(name): value for name, value in (self.cells or {}).items()}
        return next((cells[name] for name in names if name in cells), None)

    def identity(self) -> str:
        return self.digest() if self.digest else hash_feed(self.read())


@dataclass(frozen=True)
class Context:
    """The model and the options, and a place for what the user should be told."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """Empty when they are not known."""
    options: DataOptions
    model_path: Path | None
    stream_limit: int
    """How many feeds to take from an iterator, which may be endless."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    columns: dict[str, tuple[Path, list[str]]] = field(default_factory=dict)
    """For an input that a table feeds: the first such table, and its columns in their order."""
    used: set[str] = field(default_factory=set)
    """The options that a reader has applied."""
    files: set[Path] = field(default_factory=set)
    """Those that hold samples."""
    optional: tuple[TensorSpec, ...] = ()
    """Inputs with a default, which are fed if the samples have them."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    text_role: str | None = None
    """Whether the texts are known to be of a "query" or a "document"."""
    sequences: bool = False
    """Whether a sample is a stream's whole sequence. `inputs` then leaves out the states."""
    splits_pairs: bool = False
    """Whether the two texts of a row are two samples, as an embedding model takes them."""
    in_lists: bool = False
    """Whether the samples of one query are drawn together."""
    has_towers: bool = False
    """Whether pictures and texts go their own ways through the model, in any numbers."""
    captions: list[Path] = field(default_factory=list)
    """The files of the texts that its towers got last, which serve pictures that come with none."""
    loop: Loop | None = None
    """The kind of job, if it has many calls. `inputs` are then those of its first."""
    named: Path | None = None
    """The model as the user named it, which for a download or an export is not `model_path`."""
    writer: Callable[[int, bool], Sequence[Sample]] | None = None
    """Has the model write so many samples, by genre. Unless they are needed, it may write none."""

    @property
    def continues_text(self) -> bool:
        return self.loop is not None and self.loop.continues_text

    def tokenizer_file(self) -> Path | None:
        path = self.options.tokenizer or self.beside_model("tokenizer.json")
        return path / "tokenizer.json" if path and path.is_dir() else path

    def beside_model(self, name: str) -> Path | None:
        folders = companion_folders(self.model_path) if self.model_path else []
        # A broken link is there too, and reading it will name it.
        return next((place / name for place in folders if os.path.lexists(place / name)), None)

    def config(self, name: str) -> dict[str, Any]:
        path = self.beside_model(name)
        return read_config(path) if path else {}


@dataclass(frozen=True)
class Metric:
    """A score from labels or the user's function. It gets the answer to each sample, in order."""

    name: str
    score: Callable[[Sequence[Feed]], float]
    higher_is_better: bool = True
    review: Callable[[Sequence[Feed]], Metric] | None = None
    """Holds the labels against the float model's answers, and gives the metric to use."""
    note: str | None = None
    doubt: str | None = None
    """Why a drop in this score would prove nothing."""
    error_rate: bool = False
    beside: Metric | None = None
    """A second score, which is reported and never gated."""


class Split(Lazy[Feed]):
    """Feeds that judge a model."""

    def __init__(
        self,
        samples: Sequence[Sample] = (),
        groups: Sequence[Hashable] = (),
        loudness: Sequence[Loudness] = (),
        fitted: int = 0,
    ) -> None:
        """Those of one group count once. Weights were fitted to the last so many."""
        super().__init__(len(samples), lambda index: samples[index].read())
        self.samples, self.groups, self.loudness, self.fitted = samples, groups, loudness, fitted

    def first(self, count: int) -> Split:
        fitted = max(min(count, len(self)) - len(self) + self.fitted, 0)
        return Split(self.samples[:count], self.groups[:count], self.loudness[:count], fitted)


@dataclass(frozen=True)
class Samples:
    """Feeds that are read on demand, in any order, from any thread."""

    calibration: Sequence[Feed]
    check: Split
    """For the reported figures. The calibration samples themselves unless `held_out`."""
    held_out: bool
    calibration_ids: tuple[str, ...]
    """For each calibration sample, a hash of its content and preprocessing; never its path."""
    check_ids: tuple[str, ...]
    description: str
    """One line: where the samples came from, their count, shape and value range."""
    fit: Sequence[int] = ()
    """The places in `calibration` of those that weights may be fitted to."""
    refit: Sequence[Feed] = ()
    """Those and, for `--prune-width`, more."""
    choose: Split = field(default_factory=Split)
    """What a search judges on: the rest of `calibration`, and then those too."""
    metric: Metric | None = None
    """Scores outputs on `check`."""
    search: Split = field(default_factory=Split)
    """With `--max-drop`: the evaluation samples that the search may use. Never in `check`."""
    search_metric: Metric | None = None
    """Scores outputs on `search`."""
    own_check: Split = field(default_factory=Split)
    """Beside a user's samples: the model's own, which show a weak genre and judge no gate."""
    synthetic: bool = False
    """Made-up values: enough to run and time a model, but not to judge its accuracy."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    loudness: Sequence[Loudness] = ()
    """Of `calibration`."""
    unread: int = 0
    """How many more samples the check could have."""
    widened: Callable[[int], Samples] | None = None
    """The same with up to so many more in `check`."""
    files: frozenset[Path] = frozenset()
    """All that were opened as data, whether or not one of their samples was chosen."""

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(self.calibration_ids).encode()).hexdigest()


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def companion_folders(model: Path) -> list[Path]:
    """Where a model's other files lie. Hub repositories keep them above their `onnx` folder."""
    if model.is_dir():
        return [model]
    folder = model.absolute().parent
    return [model.parent, *([folder.parent] if folder.name == "onnx" else [])]


def is_embedder(model: Path) -> bool:
    """Whether sentence-transformers pools its outputs, whatever architecture its config names."""
    marks = "1_Pooling", "sentence_bert_config.json", "config_sentence_transformers.json"
    return any((place / mark).exists() for place in companion_folders(model) for mark in marks)


def feeds_of(samples: Sequence[Sample]) -> Sequence[Feed]:
    return Lazy(len(samples), lambda index: samples[index].read())
