"""Where the model will run. Adding a target adds a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantize_cli.plan.precisions import PRECISIONS, PrecisionSpec


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    rules: str
    """The keys of `RULES`, in `audit/rules.py`, that a file for this target must meet."""
    formats: tuple[str, ...] = tuple(name for name, row in PRECISIONS.items() if row.option)
    """The precisions that a user may ask for."""
    steps: tuple[str, ...] = ("per-token", "weights", "float")
    """The precisions that the quality floor may raise a layer to, cheapest first."""
    integer_layers: tuple[str, ...] = ("Conv", "MatMul", "Gemm")
    units: Literal["between-layers", "residuals", "all"] = "between-layers"
    """Which unweighted nodes are quantized. With "residuals", no layer's output is."""
    symmetric: bool = False
    pair_safe: bool = False
    """Whether weights must not overflow the kernels of x86 without VNNI."""
    integer_bias: bool = True
    per_channel_matmul: bool = True
    static_shapes: bool = False
    least_range: float = 0.0
    fixed_16_bit: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    """The scale and zero point that an operator's 16-bit output must have."""
    processors: tuple[str, ...] = ()
    """The processors on which onnxruntime's CPU provider is this target."""
    provider: str | None = None
    """The onnxruntime provider that is this target. None for the CPU provider."""

    @property
    def is_portable(self) -> bool:
        """Whether it stands for whichever machine runs the tool."""
        return len(self.processors) > 1


_WITH_TRANSPOSED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_PLAIN_QDQ = "weight-axis operators constant-scales per-tensor-activations"

_ROWS = (
    Target(
        name="cpu",
        rules="pair-safe unsigned weight-axis",
        pair_safe=True,
        processors=("x86", "vnni", "arm"),
    ),
    Target(name="vnni", rules="unsigned weight-axis", processors=("vnni",)),
    Target(name="arm", rules="weight-axis", processors=("arm",)),
    Target(
        name="openvino",
        rules="pair-safe-by-position activation-product",
        formats=("int8", "weights", "int4"),
        integer_layers=_WITH_TRANSPOSED,
        units="residuals",
        pair_safe=True,
        integer_bias=False,
        provider="OpenVINOExecutionProvider",
    ),
    Target(
        name="tensorrt",
        rules=f"{_PLAIN_QDQ} types zero-point float-bias placement",
        formats=("int8", "weights"),
        integer_layers=_WITH_TRANSPOSED,
        units="residuals",
        symmetric=True,
        integer_bias=False,
        provider="TensorrtExecutionProvider",
    ),
    Target(
        name="qnn",
        rules=f"{_PLAIN_QDQ} static-shapes control-flow unsigned-8-or-16 range whole-units "
        "unit-type int32-bias matmul-weights fixed-scales",
        formats=("int8", "int16"),
        steps=("int16",),
        integer_layers=(*_WITH_TRANSPOSED, "Gather"),
        units="all",
        per_channel_matmul=False,
        static_shapes=True,
        least_range=1e-4,
        fixed_16_bit={"Sigmoid": (1 / 65536, 0), "Tanh": (1 / 32768, 32768)},
        provider="QNNExecutionProvider",
    ),
)
TARGETS: Mapping[str, Target] = {row.name: row for row in _ROWS}


@dataclass(frozen=True)
class Format:
    """The kind of file to write."""

    target: Target
    precision: PrecisionSpec
    """What each layer gets, unless there is a reason for another."""
    per_tensor: bool
    block_size: int
    simulated_bits: int | None
    own_operators: bool = False
    """Whether onnxruntime's own operators may be written."""

    @property
    def steps(self) -> tuple[str, ...]:
        """The precisions that the quality floor may raise a layer to."""
        own = (name for name, row in PRECISIONS.items() if row.needs_own_operators)
        names = (*self.target.steps, *(own if self.own_operators else ()))
        return tuple(sorted(names, key=lambda name: PRECISIONS[name].rank))

    @property
    def eight_bits(self) -> str:
        """The fastest precision for a layer of a 4-bit model that needs more."""
        return next(name for name in self.steps if not PRECISIONS[name].is_integer)

    @property
    def opset(self) -> int:
        rows = (PRECISIONS[name] for name in (self.precision.name, *self.steps))
        return max(row.opset for row in rows if not (row.blocks and self.own_operators))
