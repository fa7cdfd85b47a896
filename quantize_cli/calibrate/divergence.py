"""KL(P || Q) for many clip points at once, from running sums rather than from each bin.

P is the histogram between two clip points, with the clipped counts added to its end bins. Q is
the same bins without those counts, each group's total spread over its bins where P is not zero.
Q is constant inside a group, so a candidate costs one logarithm a group.
"""

import numpy as np

from quantize_cli.numerics.tensors import Array

_SERIES_TERMS = 16  # Enough for float64, since the shift is far under 1.


def divergences(counts: Array, bounds: Array, filler: float = 0.0) -> Array:
    """One divergence for each row of `bounds`; infinite where it is undefined.

    A row holds the rising bin indices at which its groups start, and then where the last ends.
    With a `filler`, empty bins get that count, and the others give up its total equally.
    """
    counts = counts.astype(np.float64)
    running = _running(counts)
    first, last = bounds[:, 0], bounds[:, -1] - 1
    kept = np.diff(running[bounds])
    occupied = np.diff(_running(counts > 0)[bounds])
    mass, ends = kept.copy(), []
    for group, end, clipped in (
        (0, first, running[first]),
        (-1, last, running[-1] - running[last + 1]),
    ):
        mass[:, group] += clipped
        occupied[:, group] += (counts[end] == 0) & (clipped > 0)
        ends.append(counts[end] + clipped)

    with np.errstate(divide="ignore", invalid="ignore"):
        size = last + 1 - first
        p_gives = filler * (size / occupied.sum(axis=1) - 1)
        q_gives = filler * (size / (occupied * (kept > 0)).sum(axis=1) - 1)
        q = np.where(kept > 0, kept / occupied - q_gives[:, None], filler)
        p_log_q = (mass - occupied * p_gives[:, None]) * np.log(np.where(occupied > 0, q, 1))
        p_log_p = _inner_p_log_p(counts, first + 1, last, p_gives)
        for p in ends:
            p_log_p += np.where(p > 0, (p - p_gives) * np.log(p - p_gives), 0)
        found = (p_log_p - p_log_q.sum(axis=1)) / running[-1] + np.log(
            kept.sum(axis=1) / running[-1]
        )
    return np.where(np.isfinite(found), found, np.inf)


def _inner_p_log_p(counts: Array, start: Array, stop: Array, shift: Array) -> Array:
    """The sum of (c - shift) log(c - shift) over the non-zero counts c of each slice.

    As a power series in the shift, which is under 1, each term is again a running sum.
    """

    def summed(terms: Array) -> Array:
        running = _running(np.where(counts > 0, terms, 0))
        return np.asarray(running[stop] - running[start])

    total = summed(counts * np.log(counts))
    if shift.any():
        total -= shift * summed(np.log(counts) + 1)
        for power in range(1, _SERIES_TERMS):
            total += shift ** (power + 1) / (power * (power + 1)) * summed(counts**-power)
    return total


def _running(values: Array) -> Array:
    return np.concatenate([[0.0], np.cumsum(values)])
