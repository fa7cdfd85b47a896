"""How far an agreement might lie from that on endless samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantize_cli.tasks.task import Tally, Task, total_of

_DRAWS = 400  # More steady the ends by under a tenth of the interval.
_Z = 1.96


def interval(task: Task[Any], tallies: Sequence[Tally]) -> tuple[float, float]:
    """At 95%, by a bootstrap over whole answers, since the errors within one go together."""
    total, table = total_of(tallies), np.array([[*x[:4], *x.extra.ravel()] for x in tallies])
    share, random = task.share(total), np.random.default_rng(0)
    shares = [share]
    for _ in range(_DRAWS):
        drawn = np.bincount(random.integers(len(table), size=len(table)), minlength=len(table))
        sums = drawn @ table
        count, agreed, loss, weight = sums[:4]
        if count:
            extra = sums[4:].reshape(total.extra.shape)
            shares.append(task.share(Tally(count, agreed, loss, weight, extra)))
    ends = [share, *np.percentile(shares, [2.5, 97.5])]
    # A bootstrap sees no doubt where everything agrees.
    ends += wilson(share, total.units) if task.counted else ()
    return max(min(ends), 0), min(max(ends), 1)


def wilson(share: float, count: float) -> tuple[float, float]:
    middle = share + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(max(share * (1 - share), 0) / count + _Z**2 / (4 * count**2))
    return (middle - reach) / (1 + _Z**2 / count), (middle + reach) / (1 + _Z**2 / count)
