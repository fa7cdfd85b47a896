"""Samples louder than any at hand. No interval can see a peak that no sample held."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantize_cli.numerics.masks import HUGE
from quantize_cli.numerics.tensors import Array, Feed

Loudness = Mapping[str, Array]
"""For each float input of a sample: its largest magnitude, and its power."""
_LEAST_SAMPLES = 8
_STEPS = 4
_RAREST = 1 / 50  # Of one sample in all those at hand.
_CAUTION = 1.4  # Standard errors. Samples that lack the loud ones also show too short a tail.
_LONG_TAIL = 1.5  # Times the loudest feed. A shorter tail is clipped too little to matter.


def loudness_of(feed: Feed) -> Loudness:
    floats = {name: x.ravel() for name, x in feed.items() if x.dtype.kind == "f" and x.size}
    return {
        name: np.array([max(x.max(), -x.min()), np.square(x, dtype=float).mean()])
        for name, x in floats.items()
    }


def louder_samples(
    feeds: Sequence[Feed], own: Sequence[Loudness], every: Sequence[Loudness]
) -> Iterator[tuple[float, Feed]]:
    """The loudest feeds, scaled up as far as rarer samples are likely to be, with their shares.

    Both measures must have a long tail. In plain noise only the peaks vary, and in pictures only
    the power. `every` is of all samples at hand, and `own` of the feeds.
    """
    shares = np.geomspace(1 / len(feeds), _RAREST / len(every), _STEPS + 1)
    # A rare sample's harm grows faster than its share falls, so each step takes a late one.
    typical = (shares[:-1] ** 0.4 * shares[1:] ** 0.6).tolist()
    tails = {}
    for name in own[0]:
        seen, known = ([x[name] for x in some if name in x] for some in (own, every))
        tail = np.transpose([_tail(measure, typical) for measure in np.transpose(known)])
        if (tail[-1] > _LONG_TAIL * np.max(seen, axis=0)).all():
            tails[name] = tail
    peaks = [sum(x[name][0] for name in tails if name in x) for x in own]
    loudest = itertools.cycle(np.argsort(peaks)[::-1][:_STEPS].tolist())
    for step, index in zip(range(_STEPS * bool(tails)), loudest, strict=False):
        feed, now = feeds[index], own[index]
        scaled = {
            name: np.asarray(feed[name] * min(tail[step] / now[name]), feed[name].dtype)
            for name, tail in tails.items()
            if name in now and 0 < now[name][0] < HUGE
        }
        yield float(shares[step] - shares[step + 1]), feed | scaled


def _tail(sizes: Array, shares: Sequence[float]) -> list[float]:
    """The sizes that these shares of samples exceed, by Hill's fit of a power law."""
    found = sorted((x for x in sizes if 0 < x < HUGE), reverse=True)
    if len(found) < _LEAST_SAMPLES:
        return [0] * len(shares)
    top = max(math.isqrt(len(found)), 4)
    # Beyond a half, the fit is more likely a gap between two kinds of sample than a tail.
    slope = float(np.mean(np.log(found[:top]))) - math.log(found[top])
    slope = min(slope * (1 + _CAUTION / math.sqrt(top)), 0.5)
    fitted = (found[top] * (top / len(found) / share) ** slope for share in shares)
    return list(map(max, fitted, (found[int(share * (len(found) - 1))] for share in shares)))
