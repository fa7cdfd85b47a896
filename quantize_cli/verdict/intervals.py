"""How far a figure might lie from that on endless samples."""

import math
from collections.abc import Callable, Hashable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.tensors import Array

_DOUBT = 0.025  # At each end.
_DRAWS = 600  # More steady the ends by under a tenth of the interval.
_FOLDS = 512  # More samples than this are drawn in folds, which gives the same spread.


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    samples: int = 0

    def stretched(self, factor: float) -> "Estimate":
        low, high = (self.value + factor * (end - self.value) for end in (self.low, self.high))
        return self._replace(low=low, high=high)

    def after(self, looks: int) -> "Estimate":
        """Two looks have 5% of doubt together. Later ones overlap them, and each gets half."""
        return self.stretched(_z(_DOUBT / 2 ** (looks - 2)) / _z(_DOUBT)) if looks > 2 else self


def by_group(rows: Array, groups: Sequence[Hashable]) -> Array:
    """The sum of each group's rows. With no groups, each row is one."""
    places = {group: place for place, group in enumerate(dict.fromkeys(groups[: len(rows)]))}
    sums = np.zeros((len(places), rows.shape[1]))
    np.add.at(sums, [places[group] for group in groups[: len(rows)]], rows[: len(groups)])
    return sums if places else rows


def estimate(
    rows: Array, figure: Callable[[Array], Array], proves: bool = True, miss: Array | None = None
) -> Estimate:
    """By a Bayesian bootstrap. `figure` maps sums of rows to figures, of which higher is better.

    If it `proves`, each end is drawn with one more sample, as extreme as any seen or as `miss`.
    For a count, that is Clopper and Pearson's bound, with a doubt even where nothing went wrong.
    """
    count, total = len(rows), rows.sum(axis=0)
    value = float(figure(total[None])[0])
    if count < 2 or not math.isfinite(value):
        return Estimate(value, -math.inf, math.inf, count)
    folds = by_group(rows, [place % _FOLDS for place in range(count)])
    weights = np.random.default_rng(0).exponential(size=(len(folds) + 1, _DRAWS)).T
    unseen = rows if miss is None else np.vstack([rows, miss])
    effects, drawn = np.nan_to_num(figure(total + unseen)), weights[:, 1:] @ folds
    ends, few, without = [], _for_few(count), figure(drawn)
    for row, share in (effects.argmin(), _DOUBT), (effects.argmax(), 1 - _DOUBT):
        seen = allowing = np.nanquantile([value, *without], share)
        if proves:
            allowing = np.nanquantile([value, *figure(drawn + weights[:, :1] * unseen[row])], share)
        # The extreme sample is an allowance for few samples already.
        ends.append(value + few * (seen - value) + min(few, 1.2) * (allowing - seen))
    return Estimate(value, min(float(ends[0]), value), max(float(ends[1]), value), count)


def _for_few(count: int) -> float:
    """A few samples show too little of their spread. Student's t, by Wallace's approximation."""
    freedom, z = count - 1, _z(_DOUBT)
    t = math.sqrt(freedom * math.expm1((z * (8 * freedom + 3) / (8 * freedom + 1)) ** 2 / freedom))
    return t / z * math.sqrt((count + 1) / freedom)


def _z(doubt: float) -> float:
    return -NormalDist().inv_cdf(doubt)
