"""Each tensor's range, from its statistics, the method and the user's overrides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantize_cli.calibrate.methods import METHODS
from quantize_cli.calibrate.statistics import Statistics
from quantize_cli.calibrate.thresholds import Range, choose_range, range_sqnr
from quantize_cli.numerics.affine import FLOAT8_DB, Grid
from quantize_cli.numerics.masks import SOFT_MASK
from quantize_cli.plan.flat_tails import Span
from quantize_cli.plan.overrides import Overrides
from quantize_cli.plan.targets import Format
from quantize_cli.plan.types import Joint

_ROOM = 1.25  # Costs 1.9 dB of step size, and spares peaks a quarter above those seen.
_EVERYTHING = -math.inf, math.inf
_JOINING_DB = 3
"""A Concat's scale spares it one rounding, which makes up for this much at another reader."""


@dataclass(frozen=True)
class Ranges:
    statistics: Mapping[str, Statistics]
    shared: Mapping[str, str]
    """For a tensor without statistics of its own, the one whose values it holds."""
    method: str
    percentile: float
    format: Format
    overrides: Overrides
    fixed_16_bit: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    """Scales and zero points that the target lays down, by tensor."""
    joints: Mapping[str, Joint] = field(default_factory=dict)
    spans: Mapping[str, Span] = field(default_factory=dict)
    """Of each tensor that only an activation reads, the values that it tells apart."""
    unclipped: bool = False
    """Clip nothing, whatever the method, and leave room for values that calibration did not see."""
    _chosen: dict[tuple[str, int], Range] = field(default_factory=dict, init=False)

    def owner(self, tensor: str) -> str:
        return self.shared.get(tensor, tensor)

    def grid(self, bits: int) -> Grid:
        floating = self.format.precision.floating
        symmetric = self.format.target.symmetric or floating
        return Grid(self.format.simulated_bits or bits, symmetric, floating)

    def of(self, tensor: str, bits: int) -> Range:
        key = self.owner(tensor), bits
        if key not in self._chosen:
            self._chosen[key] = self._joined(key[0], self._choose(key[0], self.grid(bits)), bits)
        return self._chosen[key]

    def parameters(self, tensor: str, bits: int) -> tuple[float, int]:
        """The scale and zero point."""
        if (
            bits == 16
            and self.format.simulated_bits is None
            and self.owner(tensor) in self.fixed_16_bit
        ):
            return self.fixed_16_bit[self.owner(tensor)]
        chosen = self.of(tensor, bits)
        return self.fit(chosen.low, chosen.high, bits)

    def fit(self, low: float, high: float, bits: int) -> tuple[float, int]:
        # A tensor that was always zero gets an ordinary scale, in case it is not always so.
        high = 1.0 if max(-low, high) < 1e-15 else high
        return self.grid(bits).fit(
            low, max(high, min(low, 0) + 1.01 * self.format.target.least_range)
        )

    def _joined(self, tensor: str, own: Range, bits: int) -> Range:
        """The range of the Concat that the tensor goes into, where that costs no accuracy."""
        joint = self.joints.get(tensor)
        if joint is None or own.method == "override":
            return own
        whole = self.of(joint.output, bits)
        sqnr_db = range_sqnr(self.statistics[tensor], whole.low, whole.high, self.grid(bits))
        clamps = joint.bounds[0] <= whole.low and whole.high <= joint.bounds[1]
        harmless = joint.only_reader or sqnr_db >= own.sqnr_db - _JOINING_DB
        return replace(whole, sqnr_db=sqnr_db) if clamps and harmless else own

    def _choose(self, tensor: str, grid: Grid) -> Range:
        group = self._group(tensor)
        fixed = [ends for name, ends in self.overrides.ranges.items() if self.owner(name) in group]
        if not fixed and len(group) == 1:
            chosen = self._by_method(tensor, grid)
            # Where even attention logits are quantized, a mask must saturate far below them.
            masked = (
                self.format.target.units == "all"
                and self.statistics[tensor].ignored
                and grid.bits > 8
            )
            return replace(chosen, low=chosen.low + SOFT_MASK) if masked else chosen
        ends = fixed or [(r.low, r.high) for r in (self._by_method(name, grid) for name in group)]
        low, high = min(low for low, _ in ends), max(high for _, high in ends)
        return Range(low, high, "override", range_sqnr(self.statistics[tensor], low, high, grid))

    def _by_method(self, tensor: str, grid: Grid) -> Range:
        statistics = self.statistics[tensor]
        if grid.floating:  # Clipping buys a float no finer steps, so `auto` clips nothing.
            method = "absmax" if self.method == "auto" or self.unclipped else self.method
            found = choose_range(statistics, method, replace(grid, floating=False), self.percentile)
            return replace(found, sqnr_db=FLOAT8_DB)
        # With 16 bits the steps are so fine that room costs nothing, and no tail is flat to them.
        is_fine = grid.bits > 12
        least, most = _EVERYTHING if is_fine else self._span(tensor)
        telling = statistics.clamped(least, most) if tensor in self.spans else statistics
        if not (self.unclipped or (self.method == "auto" and is_fine)):
            return choose_range(telling, self.method, grid, self.percentile)
        # Samples that all reach the same peak, as at a clamp, show that no more room is needed.
        varies = statistics.count and statistics.average_peak < 0.98 * statistics.peak
        room = _ROOM if varies else 1.0
        low, high = room * min(statistics.minimum, 0), room * max(statistics.maximum, 0)
        low, high = max(low, least), min(high, most)
        return Range(low, high, "minmax", range_sqnr(telling, low, high, grid))

    def _span(self, tensor: str) -> Span:
        """A tail is all that a tensor has, unless some values lie well inside the bound."""
        statistics, (low, high) = self.statistics[tensor], self.spans.get(tensor, _EVERYTHING)
        is_inside = statistics.maximum > low / 2 and statistics.minimum < high / 2
        applies = METHODS[self.method].skips_flat_tails and is_inside and low < 0 < high
        return (low, high) if applies else _EVERYTHING

    def _group(self, tensor: str) -> set[str]:
        """The tensors that must share this one's scale, through any chain of groups."""
        groups = [set(map(self.owner, group)) for group in self.overrides.share]
        found = {tensor}
        for _ in groups:
            found = found.union(*(group for group in groups if group & found))
        return found
