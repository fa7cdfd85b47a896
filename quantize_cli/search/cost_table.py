"""Each layer's options with their harm, time and size, and the points of their frontier."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.choose import possible, stored
from quantize_cli.plan.costs import time_of
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.result import FrontierPoint
from quantize_cli.search.frontier import Frontier, Menu, frontier_of
from quantize_cli.search.harm import Harms, Offers
from quantize_cli.search.quantizer import Allocation
from quantize_cli.support.lazy import evenly
from quantize_cli.verify.shortfalls import SMALLER

HARM, TIME, SIZE = range(3)
_PRICES = (1, 1), (1, 0.02), (0.02, 1)  # Of time and size. Each pair gives a frontier.
_SURE_GAIN = 1.1  # The times are off by about this much, so it takes this to act on them.
_SURE_IN_A_MIX = 1.3  # The best of many mixes is also the one whose time is most underrated.
_RUNG = 1e-6  # Of the time. No step is free, so that of two equal ones the lower is taken.
NEAR_ENOUGH = 1.07  # Times the least harm, or 0.3 dB.


def offers_of(start: Allocation, reason: str, only_to_8_bits: bool = False) -> Offers:
    draft = start.quantizer.draft

    def finer(name: str, now: Choice) -> Iterator[Choice]:
        higher = (
            x for x in draft.format.steps if PRECISIONS[x].rank > now.spec.rank and not now.pinned
        )
        usable = (x for x in higher if possible(draft.layers[name], x, draft.format.target))
        if name in start.quantizer.rounder.mirrors:  # The table could not share rotated weights.
            usable = (x for x in usable if not PRECISIONS[x].rotates)
        if only_to_8_bits:  # In the fastest way that leaves the input as it is.
            usable = (x for x in usable if not PRECISIONS[x].is_integer)
        most = int(now.spec.weight_bits < 8) if only_to_8_bits else None
        return (Choice(x, reason, raised=True) for x in itertools.islice(usable, most))

    own = draft.leading(start.choices).items()
    return {name: (now, *finer(name, now)) for name, now in own if not now.spec.is_float}


def in_float(start: Allocation, reason: str) -> Allocation:
    """With onnxruntime's own operators, a dense layer's other way is MatMulNBits."""
    draft, floats = start.quantizer.draft, stored(start.choices, start.choices, reason)
    moved = (x for x in floats if floats[x] != start.choices[x] and draft.format.own_operators)
    dense = (x for x in moved if draft.layers[x].kind == "dense")
    return start.with_choices(floats | {x: Choice(draft.format.eight_bits, reason) for x in dense})


def fastest(start: Allocation, reason: str, gain: float = _SURE_GAIN) -> Allocation:
    """Float compute on 8-bit weights, unless integers make those layers faster by this much."""
    floats, own = in_float(start, reason), start.quantizer.draft.leading(start.choices)
    table = CostTable(start, {name: (now, floats.choices[name]) for name, now in own.items()}, {})
    ranked = (start, 1), (table.cheapest(0) or start, gain), (floats, 1 / gain)
    differing = {n: start.quantizer.times[n] for n in own if own[n] != floats.choices[n]}
    return min(ranked, key=lambda x: x[1] * time_of(differing, x[0].choices))[0]


@dataclass(frozen=True)
class CostTable:
    """Time and size are in units of the start's, and a cost is their sum."""

    start: Allocation
    offers: Offers
    harms: Harms
    raisable_share: float | None = None
    """Of the weights under 8 bits, the most that the goal may raise."""
    must_gain: bool = False
    """Whether integers are worth having only where they are surely faster than float."""

    def cheapest(self, most_harm: float) -> Allocation | None:
        figures = self._frontier.figures
        fits = (figures[:, HARM] <= most_harm) & (figures[:, SIZE] <= self._most_size(np.inf))
        return self._least(figures[:, 1:].sum(axis=1), fits) if fits.any() else None

    def nearest(self, most_cost: float, may_grow: bool = True) -> Allocation:
        """The least harm for this cost, by only the steps that help."""
        figures = self._frontier.figures
        costs = figures[:, 1:].sum(axis=1)
        fits = figures[:, SIZE] <= self._most_size(np.inf if may_grow else 1)
        fits &= costs <= max(most_cost, costs[fits].min())
        return self._least(
            costs, fits & (figures[:, HARM] <= NEAR_ENOUGH * figures[fits, HARM].min())
        )

    def most_faithful(self, limits: Array) -> Allocation:
        """Within these limits on time and size, or else the nearest to them."""
        figures = self._frontier.figures
        limits = np.fmin(limits, [np.inf, self._in_float[SIZE] / SMALLER])
        beyond = (figures[:, 1:] / (limits + 1e-30)).clip(1).prod(axis=1)
        return self._least(figures[:, HARM], beyond == beyond.min())

    def cost(self, allocation: Allocation) -> float:
        return float(self.figures_of(allocation)[1:].sum())

    def figures_of(self, allocation: Allocation) -> Array:
        return np.asarray(self._absolute(allocation.choices) / self._units)

    def plotted(self, chosen: Allocation, closeness_db: float) -> tuple[FrontierPoint, ...]:
        """A few points, with the harm scaled to the one that was measured."""
        own, figures = self.figures_of(chosen), self._frontier.figures
        others = (figures[:, HARM] > own[HARM] / 1000) & ~np.isclose(figures[:, HARM], own[HARM])
        rows = sorted(np.unique(figures[others], axis=0), key=lambda x: x[1:].sum())
        return tuple(
            FrontierPoint(
                closeness_db + decibels(own[HARM], x[HARM]) * (x is not own),
                float(self._in_float[TIME] / x[TIME]) if x[TIME] and self._in_float[TIME] else 1.0,
                round(x[SIZE] * self._units[SIZE]),
                x is own,
            )
            for x in (*rows[:1], *evenly(rows[1:], 24), own)
        )

    def _least(self, figure: Array, fits: Array) -> Allocation:
        picks = self._frontier.picks[np.where(fits, figure, np.inf).argmin()]
        by_layer = dict(zip(self._own, picks, strict=False))
        return self.start.with_choices({n: x[by_layer[n]] for n, x in self.offers.items()})

    def _most_size(self, otherwise: float) -> float:
        most = otherwise
        if self.raisable_share is not None:
            quantizer, small = self.start.quantizer, 0.0
            for name, (now, *_) in self.offers.items():
                # A table stays in 4 bits only where its bytes do more good elsewhere.
                is_table = name in quantizer.rounder.mirrors or now.spec.suits == "table"
                share = 1 if is_table else self.raisable_share
                small += share * self._bytes(name, now) * (now.spec.weight_bits < 8)
            most = 1 + small / self._units[SIZE]
        return float(max(min(most, self._in_float[SIZE] / SMALLER), 1) + 1e-9)

    @cached_property
    def _own(self) -> Choices:
        return self.start.quantizer.draft.leading(self.start.choices)

    @cached_property
    def _units(self) -> Array:
        return np.array([1, *self._absolute(self.start.choices)[1:].clip(1)])

    @cached_property
    def _in_float(self) -> Array:
        return np.asarray(
            self._absolute(dict.fromkeys(self.start.choices, Choice("float"))) / self._units
        )

    def _absolute(self, choices: Choices) -> Array:
        harm, size = (
            sum(part(n, choices[n]) for n in self._own) for part in (self._harm, self._bytes)
        )
        return np.array(
            [harm, time_of({n: self.start.quantizer.times[n] for n in self._own}, choices), size]
        )

    def _bytes(self, name: str, choice: Choice) -> float:
        return self.start.quantizer.draft.layers[name].parameters * choice.spec.weight_bits / 8

    def _harm(self, name: str, choice: Choice) -> float:
        now, known = self.start.choices[name], self.harms.get(name, {})
        errors = self.start.quantizer.draft.errors.get(name, {})
        if not errors.keys() >= {now.precision, choice.precision}:
            errors = {x.precision: x.spec.noise_left for x in (now, choice)}
        share = errors[choice.precision] / (errors[now.precision] or 1)
        return known.get(choice.precision, known.get(now.precision, 0) * share)

    @cached_property
    def _frontier(self) -> Frontier:
        menus = list(self._menus())
        found = [frontier_of(menus, prices) for prices in _PRICES[: 3 if self.harms else 1]]
        if self.must_gain:
            sure = [x.figures[:, TIME] * _SURE_IN_A_MIX < self._in_float[TIME] for x in found]
            found = [Frontier(x.figures[y], x.picks[y]) for x, y in zip(found, sure, strict=True)]
            found.append(frontier_of(list(map(_without_integers, menus)), _PRICES[0]))
        return Frontier(*map(np.concatenate, zip(*found, strict=True)))

    def _menus(self) -> Iterator[Menu]:
        leaving = 0.0
        for name, now in self._own.items():
            offer, times = self.offers.get(name, (now,)), self.start.quantizer.times[name]
            rows = [
                (self._harm(name, x), times.by_precision[x.precision], self._bytes(name, x))
                for x in offer
            ]
            options = np.array(rows) / self._units + np.outer(range(len(offer)), [0, _RUNG, 0])
            yield Menu(
                options,
                np.array([x.spec.is_integer for x in offer]),
                times.entering / self._units[TIME],
            )
            leaving = times.leaving or leaving
        yield Menu(np.zeros((1, 3)), np.zeros(1, bool), leaving / self._units[TIME])


def _without_integers(menu: Menu) -> Menu:
    barred = menu.in_integers & ~menu.in_integers.all()
    return menu._replace(options=menu.options + np.where(barred, np.inf, 0)[:, None])
