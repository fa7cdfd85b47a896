"""What is taken from a model, and what is known of the model that is left."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import onnx_ir as ir

from quantize_cli.graph.edit import values_by_name
from quantize_cli.result import KeptWidth


@dataclass(frozen=True)
class Cuts:
    widths: Mapping[str, int] = field(default_factory=dict)
    """The units that each narrowed site keeps."""
    tokens: Mapping[int, float] = field(default_factory=dict)
    """The share that each of these attention layers keeps. They count from 1."""

    def __or__(self, other: "Cuts") -> "Cuts":
        return Cuts({**self.widths, **other.widths}, {**self.tokens, **other.tokens})

    def __bool__(self) -> bool:
        return bool(self.widths or self.tokens)

    def __hash__(self) -> int:
        return hash((frozenset(self.widths.items()), frozenset(self.tokens.items())))


@dataclass(frozen=True)
class Pruned:
    model: ir.Model
    tokens: Mapping[int, float] = field(default_factory=dict)
    merged: bool = False
    score: str = ""
    decisions: tuple[str, ...] = ()
    """The tensors that say which tokens are kept, and where the others go."""
    warnings: tuple[str, ...] = ()
    widths: tuple[KeptWidth, ...] = ()
    width_share: float = 1.0
    """Of the work of the heads and channels."""
    room_db: float | None = None
    """How close to it the quantized model must be, where the two share one floor."""

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.tokens)

    @property
    def cuts(self) -> Cuts:
        return Cuts({x.layer: x.kept for x in self.widths if x.kept < x.of}, self.tokens)

    def rewritten(self, model: ir.Model) -> Self:
        left = tuple(filter(values_by_name(model).__contains__, self.decisions))
        return replace(self, model=model, decisions=left)
