"""What a layer costs in each precision, on each kind of processor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantize_cli.numerics.rotation import RUN
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.precisions import PRECISIONS, PrecisionSpec
from quantize_cli.plan.types import Choices

_LONE_FLOAT_ROW = 3  # Times the wait for one row in 8 bits, since there are more bytes to read.


@dataclass(frozen=True)
class LayerTimes:
    """In the time of one multiplication of a wide integer layer."""

    by_precision: Mapping[str, float]
    entering: float = 0.0
    """To convert a convolution's input, where the one before it computes in the other type."""
    leaving: float = 0.0
    """To convert its output, if it is the last and computes in integers."""


Times = Mapping[str, LayerTimes]


def time_of(times: Times, choices: Choices) -> float:
    total, in_integers, leaving = 0.0, False, 0.0
    for name, layer in times.items():
        total += layer.by_precision[choices[name].precision]
        if layer.entering:
            total += layer.entering * (choices[name].spec.is_integer != in_integers)
            in_integers, leaving = choices[name].spec.is_integer, layer.leaving
    return total + leaving * in_integers


@dataclass(frozen=True)
class CostModel:
    extra_time: Mapping[str, float]
    """By precision, as a share of a dense layer's time in int8. Any other is float compute."""
    float_extra_time: float
    conv_extra_time: float
    """The same for a wide convolution in float."""
    elementwise: float
    """The integer multiplications that take as long as one value through an elementwise node."""
    conversion: float
    """The same for one value between a float and an integer convolution, whose layouts differ."""
    conv_value: float = 0
    """And for each value that an integer convolution reads or writes."""
    narrow: float = 0
    """With this many channels in a group, or fewer, integers multiply no faster than floats."""
    noticeable_work: float = 1e6
    """Under this many multiplications, a separate bias node takes no time worth saving."""
    lone_row: float = 16
    """A product of one row waits for its weights, and takes as long as this many rows of many."""
    padding_pays: bool = False
    """Whether the fast convolution kernel gains more than the channels that it needs cost."""

    def for_integer_hardware(self) -> "CostModel":
        """Where integers were asked for, they count as the faster however thin the layer."""
        return replace(self, conv_value=0, narrow=0)

    def times(
        self, layer: Layer, work: float, following: float, skips: bool = False, steps: int = 0
    ) -> LayerTimes:
        """`following` values pass the nodes after it, which compute in the type that it does.

        `skips` says that a rotation takes the place of a node that smooths. Besides its
        `work`, the layer is called on one row for so many `steps`.
        """
        rows, weight = work / layer.parameters, layer.weight
        inputs, outputs = rows * weight.inputs, rows * weight.shape[weight.axis]

        def dense(spec: PrecisionSpec) -> float:
            scaling = per_token_values(inputs, outputs) * (spec.input_scales == "per-token")
            rotating = inputs * (RUN * (1 + self.float_extra_time) - self.elementwise * skips)
            extra = self.extra_time.get(spec.name, self.float_extra_time)
            stepping = steps * layer.parameters * self.lone_row
            stepping *= 1 if spec.is_integer or spec.blocks else _LONE_FLOAT_ROW
            added = self.elementwise * scaling + rotating * spec.rotates + stepping
            return work * (1 + extra) + added

        def conv(spec: PrecisionSpec) -> float:
            in_float = work * (1 + self.conv_extra_time) + self.elementwise * following
            if self.extra_time.get(spec.name) != 0:
                return in_float
            channels = min(weight.inputs, weight.shape[0]) / weight.groups
            gain = self.conv_extra_time * max(channels - self.narrow, 0) / (channels + self.narrow)
            saved = work * (1 + self.conv_extra_time) * gain / (1 + gain)
            return in_float - saved + self.conv_value * (inputs + outputs + 3 * following)

        if layer.kind != "conv":
            return LayerTimes({name: dense(spec) for name, spec in PRECISIONS.items()})
        ends = self.conversion * inputs, self.conversion * outputs
        return LayerTimes({name: conv(spec) for name, spec in PRECISIONS.items()}, *ends)

    def gains_by_fused_bias(self, layer: Layer, work: float) -> bool:
        many_rows = work >= max(4 * layer.parameters, self.noticeable_work)
        return layer.kind == "dense" and layer.takes_bias and many_rows


def per_token_values(inputs: float, outputs: float) -> float:
    """Values touched: peaks and a division before, and a product and the unfused bias after."""
    return 1.5 * inputs + 2 * outputs


_INTEGER = dict.fromkeys(
    ("int8", "int8-lstm", "per-token", "rotated", "dynamic", "int4", "int4-experts", "float8"), 0
)
UNMEASURED = CostModel(
    extra_time=_INTEGER | {"int8-blocks": 0.5},
    float_extra_time=1,
    conv_extra_time=1,
    elementwise=38,
    conversion=30,
)
"""Estimates for any other processor. No layer is assumed slower in integers."""
AVX2 = CostModel(
    extra_time=_INTEGER | {"int8-blocks": 1.3},
    float_extra_time=0.8,
    conv_extra_time=1.05,
    elementwise=26,
    conversion=60,
    conv_value=5,
    narrow=8,
)
"""From `benchmarks/kernels.py` on EPYCs, where float's extra time was 0.5 to 0.85. `conversion`
and `narrow` follow VNNI's, and so does `lone_row`, though the benchmark gives 9 here."""
VNNI = CostModel(
    extra_time=_INTEGER | {"int8-blocks": 1.1},
    float_extra_time=1.5,
    conv_extra_time=2.5,
    elementwise=38,
    conversion=130,
    conv_value=13,
    narrow=8,
    padding_pays=True,
)
"""From `benchmarks/kernels.py` on a Xeon. The convolutions' figures were fitted to 22 networks,
each in float, in integers and in two mixes, and give their speed-ups to about 13%."""
COSTS: Mapping[str, CostModel] = {"x86": AVX2, "vnni": VNNI}
