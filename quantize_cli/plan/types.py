"""The Plan: plain frozen data that says what `emit` is to write."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from quantize_cli.numerics.tensors import Array
from quantize_cli.numerics.tokens import TokenScale
from quantize_cli.plan.precisions import PRECISIONS, PrecisionSpec


@dataclass(frozen=True)
class Choice:
    precision: str
    reason: str | None = None
    pinned: bool = False
    """Set by the user, so no search may change it."""
    raised: bool = False
    precaution: bool = False
    """Taken before any measurement, so a search may find it needless."""
    fuse_bias: bool = False
    """Write an int8 dense layer as MatMulInteger, the one form whose kernel also adds the bias."""

    @property
    def spec(self) -> PrecisionSpec:
        return PRECISIONS[self.precision]

    @property
    def writer(self) -> str:
        return "matmul-integer" if self.fuse_bias else self.spec.writer


Choices: TypeAlias = Mapping[str, Choice]
"""For each layer, by name."""


def all_float(choices: Choices) -> bool:
    return all(choice.spec.is_float for choice in choices.values())


@dataclass(frozen=True)
class Joint:
    """A Concat that a tensor goes into. With the same scale on both, the kernel only copies."""

    output: str
    only_reader: bool
    bounds: tuple[float, float]
    """Those of a clamp whose work the tensor's own range must go on doing."""


@dataclass(frozen=True)
class FusedAttention:
    layers: tuple[str, ...]
    """Those of the queries, keys and values. The operator takes the name of the first."""
    factor: float


@dataclass(frozen=True)
class Plan:
    choices: Choices
    reads: Mapping[tuple[str, int], int]
    """The bits in which a node, by name, reads one of its inputs."""
    writes: Mapping[str, int]
    """The bits in which a tensor is made, and so seen by all its readers."""
    shared: Mapping[str, str]
    """For a tensor that keeps another's scale, that other."""
    clamped: frozenset[str]
    """Outputs of a Relu or Clip that is part of the integer node before it."""
    calibrated: Mapping[str, int]
    """The bits of each tensor that needs a range of its own, in graph order."""
    joints: Mapping[str, Joint]
    fused: Mapping[str, FusedAttention] = field(default_factory=dict)
    """By the name of each Softmax."""


@dataclass(frozen=True)
class RoundedWeight:
    codes: ir.TensorProtocol
    scale: Array
    """One value, one for each channel, or [blocks, channels]."""
    axis: int
    block: int = 0
    zero_point: Array | None = None
    packed_bits: int = 0
    """If set, all three are as MatMulNBits takes them, with a row for each output channel."""
    byte_zero: int = 0
    """The code of zero, where `packed_bits` is 8."""


@dataclass(frozen=True)
class Tie:
    """A table that is stored as another layer's weight, times a factor for each column."""

    layer: str
    factors: Array | None
    """None for float16 weights that were not smoothed, which are the table as they stand."""


@dataclass(frozen=True)
class SecondPart:
    """Rows that are added to some of a table's."""

    places: Array
    """For each row of the table, the one here."""
    rows: RoundedWeight


@dataclass(frozen=True)
class RoundedLayer:
    weights: tuple[RoundedWeight, ...]
    sqnr_db: float
    bias: Array | None = None
    token_scale: TokenScale | None = None
    tie: Tie | None = None
    refinements: tuple[str, ...] = ()
    second_part: SecondPart | None = None
    unsmoothed: Array | None = None
    """For a rotated layer that does without its smoothing: the factors that undo that."""
