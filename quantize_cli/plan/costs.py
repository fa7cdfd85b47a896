"""What a layer costs in each precision, on each kind of processor."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantize_cli.plan.layers import Layer
from quantize_cli.plan.precisions import PrecisionSpec
from quantize_cli.plan.types import Choices


@dataclass(frozen=True)
class CostModel:
    extra_time: Mapping[str, float]
    """By precision, as a share of the layer's time in int8. Any other counts as float compute."""
    float_extra_time: float
    elementwise: float
    """The integer multiplications that take as long as one value through an elementwise node."""
    least_intensity: float
    """Multiplications for each value read or written, under which conversions eat the gain."""
    least_mixed_intensity: float
    """The same where some layers are float. Those at each edge then count once more."""
    noticeable_work: float
    """Under this many multiplications, a separate bias node takes no time worth saving."""
    lone_row: float = 16
    """A product of one row waits for its weights, and takes as long as this many rows of many."""
    padding_pays: bool = False
    """Whether the fast convolution kernel gains more than the channels that it needs cost."""

    def slowdown(self, old: PrecisionSpec, new: PrecisionSpec) -> float:
        before, after = (self.extra_time.get(x.name, self.float_extra_time) for x in (old, new))
        return after - before

    def step_cost(self, time: float, size: float, old: PrecisionSpec, new: PrecisionSpec) -> float:
        """Of moving a layer that has these shares of the model's time and size."""
        larger = (new.weight_bits - old.weight_bits) / 8
        # No step is free, so that of two which cost nothing else the lower comes first.
        return time * self.slowdown(old, new) + size * larger + 0.002 * (1 + min(new.rank, 4)) / 4

    def per_token_share(self, layer: Layer) -> float:
        """The extra time of per-token scales, as a share of a dense layer's own."""
        inputs = layer.weight.inputs
        touched = per_token_values(inputs, layer.parameters / inputs)
        return self.elementwise * touched / layer.parameters

    def gains_by_fused_bias(self, layer: Layer, work: float) -> bool:
        many_rows = work >= max(4 * layer.parameters, self.noticeable_work)
        return layer.kind == "dense" and layer.takes_bias and many_rows

    def slow_in_integers(self, layers: Mapping[str, Layer], work: Mapping[str, float]) -> list[str]:
        """The convolutions of a depthwise network so thin that it runs faster in float."""
        convs = _depthwise_network(layers)
        thin = _intensity(convs, convs, work) < self.least_intensity
        return [layer.name for layer in convs] if thin else []

    def slow_when_mixed(
        self, layers: Mapping[str, Layer], work: Mapping[str, float], choices: Choices
    ) -> bool:
        """Whether such a network loses more at its float layers' edges than the others gain."""
        convs = _depthwise_network(layers)
        integer = [layer for layer in convs if choices[layer.name].spec.is_integer]
        converted = [
            side
            for pair in itertools.pairwise(convs)
            for side in pair
            if len({choices[x.name].spec.is_integer for x in pair}) > 1
        ]
        return _intensity(integer, [*integer, *converted], work) < self.least_mixed_intensity


def _depthwise_network(layers: Mapping[str, Layer]) -> list[Layer]:
    convs = [layer for layer in layers.values() if layer.kind == "conv"]
    depthwise = sum(layer.is_depthwise and layer.weight.groups > 1 for layer in convs)
    return convs if 8 * depthwise >= len(convs) else []


def _intensity(
    working: Sequence[Layer], moving: Sequence[Layer], work: Mapping[str, float]
) -> float:
    """The multiplications of some layers, for each value that some read or write."""
    values = sum(
        work[x.name] / x.parameters * (x.weight.inputs + x.weight.shape[0]) for x in moving
    )
    return sum(work[layer.name] for layer in working) / values if values else math.inf


def per_token_values(inputs: float, outputs: float) -> float:
    """Values touched: peaks and a division before, and a product and the unfused bias after."""
    return 1.5 * inputs + 2 * outputs


_INTEGER = dict.fromkeys(("int8", "int8-lstm", "dynamic", "int4"), 0)

UNMEASURED = CostModel(
    extra_time=_INTEGER | {"per-token": 0.1, "int8-blocks": 0.5},
    float_extra_time=1,
    elementwise=38,
    least_intensity=0,
    least_mixed_intensity=22,
    noticeable_work=1e6,
)
"""Estimates for any other processor. No network is assumed slower all in integers."""

AVX2 = replace(
    UNMEASURED,
    extra_time=_INTEGER | {"per-token": 0.2, "int8-blocks": 1.3},
    float_extra_time=0.8,
    elementwise=26,
    least_intensity=22,
)
"""From `benchmarks/kernels.py` on EPYCs, where float's extra time was 0.5 to 0.85. The intensities
were set on whole models, those of the `peers` and `small` suites. `lone_row` is the figure with
VNNI, though the benchmark gives 9 here."""

VNNI = replace(
    UNMEASURED,
    extra_time=_INTEGER | {"per-token": 0.3, "int8-blocks": 1.1},
    float_extra_time=1.5,
    least_intensity=10,
    least_mixed_intensity=18,
    padding_pays=True,
)
"""From `benchmarks/kernels.py` on a Xeon, and checked on an EPYC. The mixed intensity was set on
whole networks: at 16 or less they ran at 0.7x to 1.2x of float, and over 22 at 1.4x to 2x."""

COSTS: Mapping[str, CostModel] = {"x86": AVX2, "vnni": VNNI}
