"""The ways in which a layer can compute. Adding a precision adds a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PrecisionSpec:
    name: str
    writer: str
    """The entry of `WRITERS`, in `emit/layers.py`, that writes such a layer."""
    rank: int = 0
    """The quality floor only ever moves a layer to a higher rank."""
    noise_left: float = 1.0
    """The share of its int8 noise that a layer is assumed to keep, where that is not measured."""
    option: tuple[str, str] | None = None
    """The option and value that ask for it for the whole model."""
    suits: Literal["any", "dense", "lstm", "table", "experts", "kernels"] = "any"
    """Every weighted layer, one kind only, or those with an integer kernel on the target."""
    input_scales: Literal["static", "per-token", "dynamic"] | None = None
    """How the layer's input is quantized. With None it stays in float."""
    input_bits: int = 8
    weight_bits: int = 8
    floating: bool = False
    """Whether its codes are narrow floats, and not integers."""
    blocks: bool = False
    """Whether each block of weights shares a scale, and not each output channel."""
    two_parts: bool = False
    """Whether a second table refines the rows that 8 bits serve worst."""
    rotates: bool = False
    """Whether runs of its input channels are rotated first, and its weights to match."""
    opset: int = 13
    """Per-channel scales came with opset 13; 16 bits, 4 bits and blocks with 21."""
    needs_own_operators: bool = False
    """Whether only `--form ort` can write it."""
    label: str | None = None
    """What a report calls it, if not by its name."""

    @property
    def is_float(self) -> bool:
        return self.weight_bits == 32

    @property
    def stores_only(self) -> bool:
        """Whether the weights are small on disk, and the runtime restores them at load."""
        return self.writer == "stored"

    @property
    def is_integer(self) -> bool:
        return self.input_scales is not None

    @property
    def multiplies_bytes(self) -> bool:
        return self.is_integer and self.input_bits == 8 and not self.floating

    @property
    def static_bits(self) -> int:
        """The width of the input if it has a calibrated range, and otherwise 0."""
        return self.input_bits if self.input_scales == "static" else 0

    @property
    def flag(self) -> str:
        return "--" + " ".join(self.option or ())


# fmt: off
_ROWS = (
    PrecisionSpec("int8", "qdq", option=("mode", "static"), suits="kernels", input_scales="static"),
    PrecisionSpec("int16", "qdq", rank=2, noise_left=0.3, option=("activations", "int16"),
                  suits="kernels", input_scales="static", input_bits=16, opset=21),
    PrecisionSpec("per-token", "per-token", rank=1, noise_left=0.6, suits="dense",
                  input_scales="per-token"),
    PrecisionSpec("rotated", "per-token", rank=2, noise_left=0.35, suits="dense",
                  input_scales="per-token", rotates=True, label="rotated per-token"),
    PrecisionSpec("dynamic", "per-token", option=("mode", "dynamic"), suits="dense",
                  input_scales="dynamic"),
    PrecisionSpec("int8-lstm", "lstm", suits="lstm", input_scales="dynamic",
                  needs_own_operators=True, label="integer LSTM"),
    PrecisionSpec("weights", "stored", rank=3, noise_left=0.1, option=("mode", "weights"),
                  label="float with 8-bit weights"),
    PrecisionSpec("two-part", "stored", rank=4, noise_left=0.1, suits="table", two_parts=True,
                  label="8-bit table in two parts"),
    PrecisionSpec("int8-blocks", "blocks", rank=2, noise_left=0.15, suits="dense", blocks=True,
                  needs_own_operators=True, label="int8 in blocks"),
    PrecisionSpec("int4", "blocks", option=("weights", "int4"), suits="dense", weight_bits=4,
                  blocks=True, opset=21),
    PrecisionSpec("int4-table", "stored", suits="table", weight_bits=4, blocks=True,
                  needs_own_operators=True, label="4-bit table"),
    PrecisionSpec("int4-experts", "experts", suits="experts", weight_bits=4, blocks=True,
                  needs_own_operators=True, label="4-bit experts"),
    PrecisionSpec("int8-experts", "experts", rank=2, noise_left=0.15, suits="experts", blocks=True,
                  needs_own_operators=True, label="8-bit experts"),
    PrecisionSpec("float8", "qdq", option=("activations", "float8"), suits="kernels",
                  input_scales="static", floating=True, opset=21),
    PrecisionSpec("float8-weights", "stored", rank=1, noise_left=0.5, option=("weights", "float8"),
                  floating=True, opset=21, label="float with float8 weights"),
    PrecisionSpec("float16", "stored", rank=4, noise_left=0.001, option=("weights", "float16"),
                  weight_bits=16, floating=True, label="float16 weights"),
    PrecisionSpec("float", "none", rank=5, noise_left=0, weight_bits=32),
)
# fmt: on
PRECISIONS: Mapping[str, PrecisionSpec] = {row.name: row for row in _ROWS}


def values_of(option: str) -> tuple[str, ...]:
    """The values that the rows give to `--mode`, `--weights` or `--activations`."""
    return tuple(row.option[1] for row in _ROWS if row.option and row.option[0] == option)
