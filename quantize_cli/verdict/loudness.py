"""Samples louder than any at hand. No interval can see a peak that no sample held."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantize_cli.numerics.masks import HUGE
from quantize_cli.numerics.tensors import Feed

Peaks = Sequence[Mapping[str, float]]
_LEAST_SAMPLES = 8
_STEPS = 4
_RAREST = 1 / 50  # Of one sample in all those at hand.
_CAUTION = 1.4  # Standard errors. Samples that lack the loud ones also show too short a tail.
_LONG_TAIL = 1.5  # Times the feeds' highest peak. A shorter tail is clipped too little to matter.


def louder_samples(feeds: Sequence[Feed], own: Peaks, every: Peaks) -> Iterator[tuple[float, Feed]]:
    """The loudest feeds, scaled up to the peaks that rarer samples are likely to have.

    Each comes with the share of samples that it stands for. A short tail gives none.
    `every` has the peaks of all samples at hand, and `own` those of the feeds.
    """
    shares = np.geomspace(1 / len(feeds), _RAREST / len(every), _STEPS + 1)
    # A rare sample's harm grows faster than its share falls, so each step takes a late one.
    typical = shares[:-1] ** 0.4 * shares[1:] ** 0.6
    tails = {name: _tail([x.get(name, 0) for x in every], typical.tolist()) for name in own[0]}
    seen = {name: max(x.get(name, 0) for x in own) for name in tails}
    tails = {name: x for name, x in tails.items() if x and x[-1] > _LONG_TAIL * seen[name]}
    if not tails:
        return
    loudest = sorted(range(len(feeds)), key=lambda i: -sum(own[i].get(x, 0) for x in tails))
    for step, index in zip(range(_STEPS), itertools.cycle(loudest[:_STEPS])):
        feed = feeds[index]
        scaled = {
            name: (feed[name] * (peaks[step] / own[index][name])).astype(feed[name].dtype)
            for name, peaks in tails.items()
            if 0 < own[index].get(name, 0) < HUGE
        }
        yield float(shares[step] - shares[step + 1]), feed | scaled


def _tail(peaks: Sequence[float], shares: Sequence[float]) -> list[float]:
    """The peaks that these shares of samples exceed, by Hill's fit of a power law."""
    found = sorted((x for x in peaks if 0 < x < HUGE), reverse=True)
    if len(found) < _LEAST_SAMPLES:
        return []
    top = max(math.isqrt(len(found)), 4)
    # Beyond a half, the fit is more likely a gap between two kinds of sample than a tail.
    slope = float(np.mean(np.log(found[:top]))) - math.log(found[top])
    slope = min(slope * (1 + _CAUTION / math.sqrt(top)), 0.5)
    fitted = (found[top] * (top / len(found) / share) ** slope for share in shares)
    return list(map(max, fitted, (found[int(share * (len(found) - 1))] for share in shares)))
