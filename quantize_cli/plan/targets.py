"""Where the model will run. Adding a target adds a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from quantize_cli.plan.precisions import PRECISIONS, PrecisionSpec

if TYPE_CHECKING:  # `--help` reads this table, and must not wait for onnx.
    from quantize_cli.graph.imitations import Imitation


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    rules: str
    """The keys of `RULES`, in `audit/rules.py`, that a file for this target must meet."""
    formats: tuple[str, ...] = ("int8", "int16", "dynamic", "weights", "int4", "float16")
    """The precisions that a user may ask for."""
    steps: tuple[str, ...] = ("per-token", "rotated", "weights", "two-part", "float")
    """The precisions that the quality floor may raise a layer to, cheapest first."""
    integer_layers: tuple[str, ...] = ("Conv", "MatMul", "Gemm")
    units: Literal["between-layers", "residuals", "all"] = "between-layers"
    """Which unweighted nodes are quantized. With "residuals", no layer's output is."""
    symmetric: bool = False
    signed: bool = False
    """Whether 8-bit activations are int8 although they have a zero point."""
    pair_safe: bool = False
    """Whether weights must not overflow the kernels of x86 without VNNI."""
    integer_bias: bool = True
    per_channel_matmul: bool = True
    only_dequantizes: bool = False
    """Whether an 8-bit constant may feed nothing but a DequantizeLinear."""
    whole_blocks: tuple[int, ...] = ()
    """If a weight's last block cannot be partial: the sizes of block to fall back on."""
    own_operators: bool = False
    """Whether `--form ort` is the default."""
    for_transformers_js: bool = False
    """Its release 3.8 runs onnxruntime 1.21, whose MatMulNBits takes only 4 bits."""
    static_shapes: bool = False
    least_range: float = 0.0
    fixed_16_bit: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    """The scale and zero point that an operator's 16-bit output must have."""
    processors: tuple[str, ...] = ()
    """The processors on which onnxruntime's CPU provider is this target."""
    provider: str | None = None
    """The onnxruntime provider that is this target. None for the CPU provider."""
    imitations: tuple[tuple[Literal["always", "float16", "vnni"], "Imitation"], ...] = (
        ("float16", "rounded"),
    )
    """When its runtime departs from exact arithmetic, and how. The first that applies is used."""

    @property
    def flags(self) -> str:
        """Every format that it runs, as a user asks for it."""
        flags = [PRECISIONS[name].flag for name in self.formats]
        return ", ".join(flags + [HALF_FLAG] * ("float16" in self.formats))

    @property
    def is_portable(self) -> bool:
        """Whether it stands for whichever machine runs the tool."""
        return len(self.processors) > 1


HALF_FLAG = "--activations float16"
_WITH_TRANSPOSED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_PLAIN_QDQ = "weight-axis operators constant-scales per-tensor-activations"

_ROWS = (
    Target(
        name="cpu",
        rules="pair-safe unsigned weight-axis",
        pair_safe=True,
        processors=("x86", "vnni", "arm"),
        # That of the worst of them, so that the figure and the floor hold on all.
        imitations=(("float16", "half-sums"),),
    ),
    Target(name="vnni", rules="unsigned weight-axis", processors=("vnni",)),
    Target(
        name="arm",
        rules="signed weight-axis",
        signed=True,
        processors=("arm",),
        imitations=(("float16", "half-sums"),),
    ),
    Target(
        name="web",
        rules="pair-safe unsigned weight-axis web-types",
        formats=("int8", "dynamic", "weights", "int4", "float16"),
        pair_safe=True,  # Under Node, the same file runs on the CPU's own kernels.
        own_operators=True,
        for_transformers_js=True,
        imitations=(("float16", "webgpu"),),
    ),
    Target(
        name="openvino",
        rules="pair-safe-by-position activation-product whole-blocks",
        formats=("int8", "weights", "int4", "float16"),
        whole_blocks=(128, 64, 32, 16),
        integer_layers=_WITH_TRANSPOSED,
        units="residuals",
        pair_safe=True,
        integer_bias=False,
        imitations=(("vnni", "blockwise"), ("float16", "rounded")),
        provider="OpenVINOExecutionProvider",
    ),
    Target(
        name="tensorrt",
        rules=f"{_PLAIN_QDQ} types zero-point float-bias placement narrow-constants whole-blocks",
        formats=("int8", "weights", "int4", "float16", "float8", "float8-weights"),
        only_dequantizes=True,
        whole_blocks=(128, 64),
        integer_layers=_WITH_TRANSPOSED,
        units="residuals",
        symmetric=True,
        integer_bias=False,
        provider="TensorrtExecutionProvider",
    ),
    Target(
        name="cuda",
        rules="weight-axis",
        formats=("int8", "weights", "int4", "float16"),
        units="residuals",
        symmetric=True,
        integer_bias=False,
        provider="CUDAExecutionProvider",
    ),
    Target(
        name="qnn",
        rules=f"{_PLAIN_QDQ} static-shapes control-flow unsigned-8-or-16 range whole-units "
        "unit-type int32-bias matmul-weights matmul-activations fixed-scales same-scales "
        "layer-norm erf scalar-factors",
        formats=("int8", "int16"),
        steps=("int16",),
        integer_layers=(*_WITH_TRANSPOSED, "Gather"),
        units="all",
        per_channel_matmul=False,
        static_shapes=True,
        least_range=1e-4,
        fixed_16_bit={"Sigmoid": (1 / 65536, 0), "Tanh": (1 / 32768, 32768)},
        provider="QNNExecutionProvider",
        imitations=(("float16", "rounded"), ("always", "htp")),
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
    half: bool = False
    """Whether the graph computes in float16 wherever that is safe."""
    half_cache: bool = False
    """Whether a cache is then float16 too, for a loader that a folder's config can tell so."""

    @property
    def storage(self) -> str:
        """For a layer that cannot have the precision that was asked for."""
        if not self.precision.floating:
            return "weights"
        return "float16" if self.precision.weight_bits == 16 else "float8-weights"

    @property
    def steps(self) -> tuple[str, ...]:
        """The precisions that the quality floor may raise a layer to."""
        if self.precision.floating:
            return "float16", "float"
        own = (n for n, x in PRECISIONS.items() if x.needs_own_operators and x.weight_bits == 8)
        names = (*self.target.steps, *((*own, "float16") if self.own_operators else ()))
        return tuple(sorted(names, key=lambda name: PRECISIONS[name].rank))

    @property
    def eight_bits(self) -> str:
        """The fastest precision for a dense layer of a 4-bit model that needs more."""
        return next(name for name in self.steps if not PRECISIONS[name].is_integer)

    @property
    def opset(self) -> int:
        rows = (PRECISIONS[name] for name in (self.precision.name, *self.steps))
        return max(row.opset for row in rows if not (row.blocks and self.own_operators))
