"""The allocations that no other beats in both harm and cost, by dynamic programming."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.tensors import Array

_MOST_POINTS = 600  # For each type. Beyond this, those that differ least from the next are dropped.


class Menu(NamedTuple):
    """One layer's options."""

    options: Array
    """A row for each: its harm, its time and its size."""
    in_integers: Array
    conversion: float = 0.0
    """The time lost where the type differs from that of the last layer with a conversion."""


class Frontier(NamedTuple):
    figures: Array
    """A row for each allocation: its harm, its time and its size."""
    picks: Array
    """[allocations, layers]"""


def frontier_of(menus: Sequence[Menu], prices: Sequence[float]) -> Frontier:
    """The cost of an allocation is its time and its size, at these prices."""
    figures, types, steps = np.zeros((1, 3)), np.zeros(1, bool), []
    for menu in menus:
        earlier, pick = np.divmod(np.arange(len(figures) * len(menu.options)), len(menu.options))
        figures, before = figures[earlier] + menu.options[pick], types[earlier]
        types = menu.in_integers[pick] if menu.conversion else before
        figures[:, 1] += menu.conversion * (types != before)
        costs = figures[:, 1:] @ prices
        sides = (np.flatnonzero(types == kind) for kind in (False, True))
        kept = np.concatenate([x[_best(figures[x, 0], costs[x])] for x in sides if len(x)])
        figures, types = figures[kept], types[kept]
        steps.append((earlier[kept], pick[kept]))
    picks, places = np.zeros((len(figures), len(menus)), np.int16), np.arange(len(figures))
    for layer, (earlier, pick) in reversed(list(enumerate(steps))):
        picks[:, layer], places = pick[places], earlier[places]
    return Frontier(figures, picks)


def _best(harms: Array, costs: Array) -> Array:
    order = np.lexsort((harms, costs))
    order = order[harms[order] < np.minimum.accumulate(np.append(np.inf, harms[order]))[:-1]]
    if len(order) <= _MOST_POINTS:
        return order
    # Evenly along the curve, with both of its ends.
    harm = -np.log(harms[order] + 1e-6 * harms[order[0]])
    along = sum((x - x[0]) / (x[-1] - x[0]) for x in (costs[order], harm))
    places = np.searchsorted(along, np.linspace(0, 2, _MOST_POINTS)).clip(max=len(order) - 1)
    return np.asarray(order[np.unique(places)])
