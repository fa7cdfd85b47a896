"""What the tool knows of each operator. Adding an operator adds a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Family = Literal["conv", "transposed conv", "dense", "einsum", "recurrent", "table", "experts"]


@dataclass(frozen=True)
class Weighted:
    family: Family
    weights: tuple[int, ...] = (1,)
    """The inputs that may hold weights, the usual one first."""
    bias: int | None = None
    domain: str | None = None
    """Where it is one that we quantize, its domain. The others are only read, in any domain."""
    plain: bool = False
    """Whether its usual form is a simple product or look-up, which the refinements can work on."""
    integer: bool = False
    """Whether its kernel computes on integers."""
    scale: int | None = None
    """Where an operator that is already quantized takes its weight's scale."""

    @property
    def channel_axis(self) -> int:
        axes = {"conv": 0, "table": 0, "experts": 0, "transposed conv": 1, "recurrent": 1}
        return axes.get(self.family, -1)


WEIGHTED: Mapping[str, Weighted] = {
    "Conv": Weighted("conv", bias=2, domain="", plain=True),
    "DeformConv": Weighted("conv", domain=""),
    "ConvTranspose": Weighted("transposed conv", bias=2, domain=""),
    "MatMul": Weighted("dense", (1, 0), domain="", plain=True),
    "Gemm": Weighted("dense", (1, 0), bias=2, domain="", plain=True),
    "Attention": Weighted("dense", domain="com.microsoft"),
    "Einsum": Weighted("einsum", (1, 0), domain=""),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), Weighted("recurrent", (1, 2), domain="")),
    "Gather": Weighted("table", (0,), domain="", plain=True),
    "EmbedLayerNormalization": Weighted("table", (2, 3), domain="com.microsoft"),
    "MoE": Weighted("experts", (2, 4, 6), domain="com.microsoft"),
    # What onnxruntime fuses those into, and what other tools write.
    **dict.fromkeys(("FusedConv", "NhwcConv", "NhwcFusedConv"), Weighted("conv")),
    "ConvInteger": Weighted("conv", integer=True),
    "QLinearConv": Weighted("conv", (3,), integer=True, scale=4),
    "QLinearConvTranspose": Weighted("transposed conv", (3,), integer=True, scale=4),
    **dict.fromkeys(("FusedMatMul", "FusedGemm", "TransposeMatMul"), Weighted("dense")),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), Weighted("dense", scale=2)),
    **dict.fromkeys(("MatMulInteger", "MatMulInteger16"), Weighted("dense", integer=True)),
    "MatMulIntegerToFloat": Weighted("dense", integer=True, scale=3),
    "DynamicQuantizeMatMul": Weighted("dense", integer=True, scale=2),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), Weighted("dense", (3,), integer=True, scale=4)),
    "QMoE": Weighted("experts", (2, 5, 8), scale=3),
    "QAttention": Weighted("dense", integer=True, scale=4),
    "DynamicQuantizeLSTM": Weighted("recurrent", (1, 2), integer=True, scale=8),
    "GatherBlockQuantized": Weighted("table", (0,), integer=True, scale=2),
    "QEmbedLayerNormalization": Weighted("table", (2, 3), integer=True, scale=8),
}


@dataclass(frozen=True)
class Unweighted:
    data: tuple[int, ...] | None = (0,)
    """The inputs that carry values, not settings; None for all of them."""
    moves: bool = False
    """Whether it only moves values, so that its outputs can keep its input's scale."""
    fuses: bool = False
    """Whether onnxruntime's CPU provider runs it on integers."""
    delicate: bool = False
    """Whether 8 bits are too few around it."""


_MOVES = Unweighted(moves=True, fuses=True)
_UNARY = Unweighted(fuses=True)
_VARIADIC = Unweighted(data=None, fuses=True)
_DELICATE = Unweighted(data=None, delicate=True)
UNKNOWN = Unweighted(data=None)

UNWEIGHTED: Mapping[str, Unweighted] = {
    **dict.fromkeys(("Add", "Mul", "Concat"), _VARIADIC),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu"), _UNARY),
    **dict.fromkeys(("Relu", "Clip", "HardSigmoid", "HardSwish"), _UNARY),
    **dict.fromkeys(("MaxPool", "Resize", "Reshape", "Flatten", "Transpose"), _MOVES),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Slice", "Split", "Gather"), _MOVES),
    **dict.fromkeys(("DepthToSpace", "Expand", "Tile"), _MOVES),
    **dict.fromkeys(("Softmax", "LogSoftmax", "LayerNormalization", "MatMul"), _DELICATE),
    **dict.fromkeys(("Erf", "Gelu", "Tanh", "Exp", "Log", "Sqrt", "Reciprocal"), _DELICATE),
    **dict.fromkeys(("InstanceNormalization", "RMSNormalization", "Div", "Pow"), _DELICATE),
    "Pad": Unweighted(),
}

CLAMPS = ("Relu", "Clip")
"""A QuantizeLinear that saturates at the same bounds does their work."""

AMPLIFIERS: Mapping[str, int] = {"Log": 0, "Exp": 0, "Reciprocal": 0, "Div": 1}
"""For each, the input at which one step of error can become a huge one."""

NORMS: Mapping[str, int | None] = {"LayerNormalization": 8, "InstanceNormalization": None}
"""Where every node is quantized, their bias is an int32, and their gain may have fixed bits."""
SAME_SCALE = ("Resize", "GatherElements")
"""There, these keep their input's scale too, in whatever mode."""
