"""Every option and its default, named as on the command line."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Resize = Literal["stretch", "crop", "letterbox", "letterbox-corner", "pad"]
PruneScore = Literal["auto", "received", "first-token"]
Form = Literal["qdq", "standard", "ort"]
Share = float | Literal["auto"]

REFIT_ROWS = 12288
"""For each layer whose inputs are pruned. More steady its weights little."""
DEFAULT_FLOOR_DB = 20.0
"""An error of a tenth. A higher floor keeps more accuracy, and sends more layers to float."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    samples: int = 256
    batch_size: int = 1
    input_shape: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    seed: int = 0
    labels: Path | None = None
    metric: str | Callable[..., float] | None = None

    preprocess: str | None = None
    size: tuple[int, int] | None = None
    resize: Resize | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    pixel_range: Literal[1, 255] | None = None
    bgr: bool = False
    gray: bool = False

    tokenizer: Path | None = None
    text_column: str | None = None
    max_length: int | None = None
    pad_to: int | None = None
    """0 for no padding."""
    pad_token: str | None = None

    sample_rate: int | None = None


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    task: str = "auto"
    decode: str | Callable[..., object] | None = None
    alphabet: Path | None = None
    state: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    driver: str | Callable[..., object] | None = None


@dataclass(frozen=True, kw_only=True)
class RangeOptions:
    method: str = "auto"
    percentile: float = 99.999
    stats: tuple[Path, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Scope:
    exclude: tuple[str, ...] = ()
    exclude_op: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    overrides: Path | None = None


@dataclass(frozen=True, kw_only=True)
class PruneOptions:
    prune_width: Share | None = None
    prune_tokens: Share | None = None
    prune_layers: tuple[int, ...] | None = None
    prune_score: PruneScore = "auto"
    prune_keep_first: bool = True
    prune_keep_order: bool = False
    prune_merge: bool = True

    @property
    def shares(self) -> dict[str, Share]:
        """Those that were given, by flag."""
        given = {"--prune-width": self.prune_width, "--prune-tokens": self.prune_tokens}
        return {flag: share for flag, share in given.items() if share is not None}

    @property
    def is_auto(self) -> bool:
        return "auto" in self.shares.values()


@dataclass(frozen=True, kw_only=True)
class Gates:
    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None
    min_speedup: float | None = None
    max_size: int | None = None
    strict: bool = False

    @property
    def floor_db(self) -> float:
        return DEFAULT_FLOOR_DB if self.min_sqnr is None else self.min_sqnr


@dataclass(frozen=True, kw_only=True)
class Options(Reading, TaskOptions, RangeOptions, Scope, PruneOptions, Gates):
    """All of them. Those declared here reach the stages only as what `resolve` makes of them."""

    revision: str | None = None
    effort: str = "balanced"
    per_tensor: bool = False
    target: str = "cpu"
    mode: str = "static"
    weights: str = "int8"
    block_size: int = 64
    activations: str = "int8"
    form: Form | None = None
    simulate_bits: int | None = None
    tune: bool = False
    threads: int | None = None
    provider: str = "cpu"
