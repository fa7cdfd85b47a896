"""The values of `--method`. Adding one adds a row.

A row builds a range from the operations of `Thresholds`. Nothing heavy is imported here, because
`--help` lists the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from quantize_cli.calibrate.thresholds import Bounds, Thresholds


class Method(NamedTuple):
    choose: Callable[[Thresholds], Bounds]
    label: str | None = None
    """What a report calls it, if not by its name."""
    skips_flat_tails: bool = False
    """Whether it seeks the least harm, and so may ignore what an activation ignores."""


METHODS: Mapping[str, Method] = {
    "auto": Method(lambda t: t.best_of("minmax", "kl", "percentile", "mse"), skips_flat_tails=True),
    "kl": Method(lambda t: t.kl(), "KL", skips_flat_tails=True),
    "absmax": Method(lambda t: t.absmax(), "abs-max"),
    "minmax": Method(lambda t: t.clipped_at(t.statistics.peak), "min/max"),
    "percentile": Method(lambda t: t.at_percentile()),
    "mse": Method(lambda t: t.least(t.values.squared_error), "MSE", skips_flat_tails=True),
    "average": Method(lambda t: t.clipped_at(t.statistics.average_peak)),
    "moving-average": Method(lambda t: t.clipped_at(t.statistics.moving_average_peak)),
    "emd": Method(lambda t: t.least(t.values.moment_error), "EMD"),
    "pow2": Method(lambda t: t.best_halving()),
    "kl-paddle": Method(lambda t: t.kl_as_paddle()),
    "kl-mxnet": Method(lambda t: t.kl_as_mxnet()),
}
