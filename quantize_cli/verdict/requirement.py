"""The one place that decides whether a figure is good enough."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from quantize_cli.result import Outcome
from quantize_cli.verdict.intervals import Estimate

_FAULTS: Mapping[str, Callable[[float], float]] = {
    "min-sqnr": lambda db: 10 ** (-max(db, -999) / 20),
    "min-agreement": lambda percent: 100 - percent,
    "min-speedup": lambda speedup: 1 / max(speedup, 1e-9),
    **dict.fromkeys(("max-drop", "max-size", "strict"), float),
}
"""Each figure as an amount of which less is better. For accuracy, it grows as the noise does."""
_HAIR = 1e-11  # 99 right of 100 is a drop of exactly 1%, though in binary it is a hair over.


class Requirement(NamedTuple):
    name: str
    limit: float

    def fault(self, figure: float) -> float:
        return _FAULTS[self.name](figure)

    def allows(self, figure: float) -> bool:
        allowed = self.fault(self.limit)
        return self.fault(figure) <= allowed + _HAIR * abs(allowed)

    def outcome(self, found: Estimate) -> Outcome:
        ends = [self.allows(end) for end in (found.low, found.high)]
        is_measured = not math.isnan(found.value)
        return "met" if all(ends) else "missed" if is_measured and not any(ends) else "undecided"

    def needed(self, found: Estimate) -> int | None:
        """About how many samples would decide. On a root scale, a count's spread is even."""
        value, limit, *ends = (
            math.sqrt(max(self.fault(x), 0)) for x in (found.value, self.limit, *found[1:3])
        )
        spread = abs((max(ends) if value < limit else min(ends)) - value)
        if value == limit or not math.isfinite(spread):
            return None
        return max(math.ceil(found.samples * (spread / (limit - value)) ** 2), found.samples + 1)
