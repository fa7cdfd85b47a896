"""What a run found. Plain frozen data: every report is rendered from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "skipped", "gate_missed", "nothing_quantized", "bad_input", "fault"]

Outcome = Literal["met", "missed", "undecided"]

EXIT_CODES: Mapping[Status, int] = {
    "ok": 0,
    "skipped": 0,
    "gate_missed": 1,
    "nothing_quantized": 1,
    "bad_input": 2,
    "fault": 3,
}


@dataclass(frozen=True)
class Size:
    float_bytes: int
    quantized_bytes: int

    @property
    def ratio(self) -> float:
        """How many times smaller the result is."""
        return self.float_bytes / self.quantized_bytes


@dataclass(frozen=True)
class Speed:
    """From interleaved timings: `speedup` is the median ratio, from `low` to `high` at 95%."""

    float_ms: float
    quantized_ms: float
    speedup: float
    low: float
    high: float
    rounds: int
    threads: int
    provider: str
    phases: Mapping[str, "Speed"] = field(default_factory=dict)
    """For a generation loop: the "prompt", with any encoder, and "each token" after it.
    For two towers: the "pictures" and the "texts"."""
    busy: bool = False
    """Whether other programs took the processor. The timing is then on one thread."""
    threads_asked: int = 1


@dataclass(frozen=True)
class PartReport:
    """One file of a folder."""

    name: str
    """Its stem, with which the names of its layers start if there are several files."""
    file: str
    size: Size


@dataclass(frozen=True)
class OutputQuality:
    name: str
    sqnr_db: float
    """The worst of the ways in which this output is judged. Capped at 200, for an exact match."""
    judged_on: str
    """Which way that was: "all values", "centred logits", "channels 4-35"..."""
    pooled_sqnr_db: float
    """Over all values at once, as other tools report it."""
    agreement: float | None = None
    """The share, from 0 to 1, of decisions that stayed the same."""
    agreement_kind: str | None = None
    """Which decisions: "top-1", "scores over 0.5" or "exact"."""
    no_evidence: str | None = None
    """What the float model gives on every sample, where that proves nothing: "empty", "the same"
    or "NaN or infinite". `sqnr_db` is then NaN, unless the result is plainly wrong."""
    low_db: float = -math.inf
    high_db: float = math.inf
    """The ends of the 95% interval round `sqnr_db`."""

    @property
    def rank(self) -> float:
        """For putting the worst first. No evidence is worse than any figure."""
        return -math.inf if math.isnan(self.sqnr_db) else self.sqnr_db


@dataclass(frozen=True)
class TaskScore:
    name: str
    float_score: float
    quantized_score: float
    samples: int
    higher_is_better: bool = True
    error_rate: bool = False
    low: float = -math.inf
    high: float = math.inf
    """The ends of the 95% interval round `drop_percent`. Worked out only for `--max-drop`."""
    beside: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Other scores that the task is known by, before and after."""

    @property
    def drop_percent(self) -> float:
        """The loss as a percentage of the float score or, for an error rate, of what was right."""
        loss = self.float_score - self.quantized_score
        whole = 1 - self.float_score if self.error_rate else self.float_score
        return 100 * (loss if self.higher_is_better else -loss) / (abs(whole) or 1)


@dataclass(frozen=True)
class Agreement:
    """How far the answers are the float model's, as the task reads them. It needs no labels."""

    task: str
    measure: str
    percent: float
    """NaN where there was nothing to judge. From `low` to `high` at 95%."""
    low: float
    high: float
    count: int
    unit: str
    """What `count` counts, such as "boxes"."""
    floor: float
    """`--min-agreement`, or else the task's default."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """Other measures, such as the KL divergence."""
    expected: float = math.nan
    """On further samples. Where a task has margins, they tell that better than a small count."""
    kl_by_kind: Mapping[str, float] = field(default_factory=dict)
    """A language model's KL divergence on each kind of text that it wrote itself."""


@dataclass(frozen=True)
class Panel:
    caption: str
    picture: bytes = b""
    """A JPEG file."""
    spans: tuple[tuple[str, bool], ...] = ()
    """Pieces of text, and whether each differs on the other side."""


@dataclass(frozen=True)
class Exhibit:
    """One of the worst samples, as both models answer it."""

    place: str
    percent: float
    before: Panel
    after: Panel


@dataclass(frozen=True)
class Gate:
    name: str
    """The option that set it, without its leading dashes: "min-sqnr"."""
    limit: float
    measured: float
    passed: bool
    message: str
    outcome: Outcome = "met"
    """Only "met" passes: the whole interval, from `low` to `high`, is then within the limit."""
    low: float = -math.inf
    high: float = math.inf
    needed: int | None = None
    """About how many checked samples would decide an undecided one."""


@dataclass(frozen=True)
class LayerReport:
    name: str
    op_type: str
    parameters: int
    precision: str
    """How it computes, such as "int8". "weights" is float compute on weights stored in 8 bits."""
    kernel: str | None = None
    """The operator that onnxruntime really runs it in; None when that is unknown."""
    integer_kernel: bool = False
    reason: str | None = None
    """Why it does not have the precision that was asked for."""
    raised: bool = False
    """Whether the quality floor changed it."""
    sqnr_db: float | None = None
    """At its own output, from the quantization of its input and weights alone."""
    harm_db: float | None = None
    """The model's SQNR with only this layer quantized, where the search measured that."""


@dataclass(frozen=True)
class TensorReport:
    name: str
    method: str
    """What set the range: a method's name, or "override"."""
    minimum: float
    maximum: float
    low: float
    high: float
    sqnr_db: float
    histogram: tuple[int, ...] = ()
    """Non-zero values counted in even bins from `minimum` to `maximum`."""
    kl_curve: tuple[tuple[float, float], ...] = ()
    """(threshold, divergence) pairs."""


@dataclass(frozen=True)
class KeptWidth:
    """What is left of an attention, an MLP or a block's inner channels."""

    layer: str
    """The one that reads them."""
    unit: str
    """One of "heads", "channels" and "groups"."""
    kept: int
    of: int

    def __str__(self) -> str:
        return f"{self.kept:,} of {self.of:,} {self.unit}"


@dataclass(frozen=True)
class Pruning:
    """The pruned float model against the original, before any quantization."""

    keep: float
    """The share of tokens at each of `layers`; the geometric mean, where `shares` differ."""
    layers: tuple[int, ...]
    score: str
    outputs: tuple[OutputQuality, ...]
    task: TaskScore | None
    speedup: float | None
    quantization_outputs: tuple[OutputQuality, ...]
    """The result against the pruned float model, when both keep the same tokens."""
    merged: bool = False
    """Whether dropped tokens were folded into kept ones."""
    shares: tuple[float, ...] = ()
    """Of the tokens, for each of `layers`."""
    widths: tuple[KeptWidth, ...] = ()
    width_share: float = 1.0
    """What is left of the work of the heads and channels."""


@dataclass(frozen=True)
class DataSummary:
    description: str
    calibration_samples: int
    check_samples: int
    held_out: bool
    synthetic: bool
    looks: int = 1
    """More than one where an undecided gate had more samples read."""


@dataclass(frozen=True)
class FrontierPoint:
    """One allocation of precisions that no other beats. Its figures are estimates."""

    closeness_db: float
    """The SQNR or, with a task, its loss in decibels."""
    speedup: float
    size_bytes: int
    chosen: bool = False


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of quantizing one model, or of comparing two."""

    status: Status
    model: str
    output: str | None = None
    """The file that was written, kept or compared; None when there is none."""
    error: str | None = None
    target: str | None = None
    method: str | None = None
    data: DataSummary | None = None
    size: Size | None = None
    speed: Speed | None = None
    """None where this machine cannot stand in for the target; a note then says so."""
    outputs: tuple[OutputQuality, ...] = ()
    """Empty without real data."""
    task: TaskScore | None = None
    pruning: Pruning | None = None
    gates: tuple[Gate, ...] = ()
    layers: tuple[LayerReport, ...] = ()
    tensors: tuple[TensorReport, ...] = ()
    refinements: Mapping[str, int] = field(default_factory=dict)
    """For each refinement, the number of layers on which it was kept."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    seconds: float = 0.0
    unmet: tuple[str, ...] = ()
    """Which of "smaller", "faster" and "right" was not achieved. Each has a warning."""
    quantized_share: float | None = None
    """The share of all the model's weights that are stored in 8 bits or fewer."""
    agreement: Agreement | None = None
    """None where the task is `signal`, or without real data."""
    exhibits: tuple[Exhibit, ...] = field(default=(), repr=False)
    search_runs: int = 0
    """The model runs that the quality floor's search spent."""
    parts: tuple[PartReport, ...] = ()
    """For a folder: its quantized files."""
    variant: str | None = None
    """Which of `--variants` this is."""
    floor: Gate | None = None
    """The quality floor, judged as a gate is. It fails no run."""
    next_step: str | None = None
    """What to try, where the result is under its floor."""
    frontier: tuple[FrontierPoint, ...] = field(default=(), repr=False)
    choices: Mapping[str, object] = field(default_factory=dict, repr=False)
    """All that the search decided. Pass it as `choices=` to make the same model with no search."""

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    @property
    def sqnr_db(self) -> float | None:
        """That of the worst output. NaN, which passes no comparison, if one has no evidence."""
        return min(self.outputs, key=lambda output: output.rank).sqnr_db if self.outputs else None


@dataclass(frozen=True)
class LayerSensitivity:
    name: str
    op_type: str
    alone_db: float
    """The model's SQNR with only this layer quantized."""
    cumulative_db: float
    """The model's SQNR with this layer and all worse ones in float, and the rest quantized."""
    compute_share: float
    cumulative_percent: float | None = None
    """With a task: its agreement with this layer and all worse ones in float."""


@dataclass(frozen=True)
class Analysis:
    """What `quantize analyze` found, worst layer first."""

    model: str
    data: DataSummary
    sqnr_db: float
    """With every layer quantized."""
    floor_db: float
    layers: tuple[LayerSensitivity, ...]
    overrides: str
    """The text of an overrides file that reaches the floor."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    agreement: Agreement | None = None
    """With every layer quantized. Without --min-sqnr, the decibels are then the task's loss."""
