"""A factor for each channel through SiLU or hard-swish: f(x) / s is x / s * gate(x / s * s).

Where a runtime rounds only a layer's input, a plain division after the activation does as much.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, name_of
from quantize_cli.graph.rewrite import become, multiply_result
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.flat_tails import Span
from quantize_cli.rescale.group import ChannelGroup
from quantize_cli.rescale.smoothquant import Extremes

_UNSEEN = 1.25  # Times the lowest value that the profile saw.


def telling(group: ChannelGroup, value: ir.Value, extremes: Mapping[str, Extremes]) -> Extremes:
    """A tensor's extremes among the group's channels, without the tail that a gate shuts out."""
    own, gate = extremes[name_of(value)], group.gates.get(value)
    own = own._replace(low=own.low.clip(gate.span[0])) if gate else own
    return own.among(group.places[value], group.channels)


def pass_gates(
    group: ChannelGroup, scale: Array, extremes: Mapping[str, Extremes], builder: Builder
) -> Iterator[tuple[str, Span]]:
    """Comes after every group's scale is folded. Gives the spans that have changed."""
    for x, (first, product, span) in group.gates.items():
        own = scale[group.places[product.outputs[0]]]
        factors = own.reshape(-1, *[1] * (len(x.shape or ()) - 2))
        if x not in group.places:
            multiply_result(builder, product, 1 / factors)
            continue
        restored = builder.before(first).op("Mul", x, factors)
        if first is product:
            become(product, "Mul", x, builder.op("HardSigmoid", restored, alpha=1 / 6))
        else:
            first.replace_input_with(0, restored)
        yield name_of(restored), span
        if seen := extremes.get(name_of(x)):
            # The gate shuts at another value in each channel, and most never get that far.
            yield (
                name_of(x),
                (float((np.maximum(_UNSEEN * seen.low, span[0]) / own).min()), math.inf),
            )
