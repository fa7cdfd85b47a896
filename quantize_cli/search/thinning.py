"""The cuts that do least harm for the work that they save, and the most that a goal allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.numerics.affine import decibels, noise_of
from quantize_cli.numerics.tensors import Array
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.pruner import Pruner
from quantize_cli.recipe.options import DEFAULT_FLOOR_DB
from quantize_cli.runtime.session import RunError
from quantize_cli.search.frontier import Menu, frontier_of
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.runs import Runs
from quantize_cli.support.progress import log, track
from quantize_cli.tasks.judge import Standing
from quantize_cli.tasks.signal import Signal

WORTHWHILE = 0.05  # Of the time. For less, a model is not fitted to the user's samples.
_PROBED_ERROR = 1e-3  # Of a site's whole output. A smaller one says nothing about larger ones.
_WIDTH_POWER = 2  # Later layers absorb a small error, but not a large one.
_TOKEN_SHARES, _PROBED_SHARE = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2), 0.5
_TOKEN_POWER = 3  # The harm grows about so with the share that is dropped, since the idle go first.
_MEASURED_POWER = 0.7  # Along the frontier, the measured harm grows so with the estimated one.
_TRIALS, _AIM = 3, 0.9
_MOST_STEP = 6  # Times the harm. Further from the goal, a trial does not tell how far it is.
_SAFER = 2.5  # Times less harm, for a second try.

Steps = list[tuple[Cuts, float]]
"""One site's or one layer's, each with its harm."""


class Room(NamedTuple):
    cuts: Cuts
    quantization_db: float
    """How close the quantized model must then be to the pruned one."""


def noise_on_few(model: ir.Model, runs: Runs) -> float:
    """Of the outputs, by their mean error. One near tie would decide a task's loss, or a square."""
    judge, (answers, _) = runs.trials.judge, runs.trials.answers(model, runs.arithmetic, runs.few)
    errors = []
    for exact, sample, answer in zip(judge.reference, judge.samples, answers, strict=False):
        found = Signal([exact], [sample], judge.setup).qualities([answer], proves=False)
        read = [x for x in found if judge.task and x.name in judge.task.outputs] or found
        errors.append(noise_of(max(min(x.pooled_sqnr_db for x in read), 0) / 2))
    return float(np.mean(errors)) ** 2


def width_options(pruner: Pruner, runs: Runs) -> Iterator[Steps]:
    """One run shows a site's harm at half its width, and its own error tells that at the others."""
    surgery = pruner.surgery
    for name, site in track(surgery.sites.items(), "weighing heads and channels"):
        errors = surgery.errors(name)
        least = _PROBED_ERROR * errors[min(errors)]
        telling = (x for x in site.widths if 2 * x <= site.count and errors[x] >= least)
        probed = next(telling, site.widths[-1])
        try:
            harm = noise_on_few(surgery.narrowed({name: probed}), runs)
        except RunError as error:  # The export works out some size in a way that no cut follows.
            log.debug("%s stays whole: %s", name, error)
            continue
        growth = {
            x: (error / (errors[probed] + 1e-15)) ** _WIDTH_POWER for x, error in errors.items()
        }
        yield [(Cuts({name: x}), harm * growth[x]) for x in errors if x < site.count]


def token_options(pruner: Pruner, runs: Runs) -> Iterator[Steps]:
    for number in track(pruner.token_layers(5), "weighing tokens"):
        harm = noise_on_few(pruner.pruned(Cuts({}, {number: _PROBED_SHARE})).model, runs)
        growth = (((1 - x) / (1 - _PROBED_SHARE)) ** _TOKEN_POWER for x in _TOKEN_SHARES)
        yield [
            (Cuts({}, {number: x}), harm * y) for x, y in zip(_TOKEN_SHARES, growth, strict=True)
        ]


@dataclass(frozen=True)
class Ladder:
    """The frontier of cuts on top of `base`, from the least harm to the least work."""

    pruner: Pruner
    base: Cuts
    options: Sequence[Steps]

    @cached_property
    def _points(self) -> list[tuple[Cuts, float]]:
        rows, share = [[(Cuts(), 0.0), *x] for x in self.options], self.pruner.work.share
        # Shares of tokens multiply, so it is the logarithms of the work that add.
        tables = (
            [(harm, math.log(share(self.base | x) + 1e-9), 0) for x, harm in row] for row in rows
        )
        found = frontier_of([Menu(np.array(x), np.zeros(len(x), bool)) for x in tables], (1, 0))
        points = []
        for place in np.argsort(found.figures[:, 0], kind="stable"):
            cuts = self.base
            for row, pick in zip(rows, found.picks[place], strict=True):
                cuts |= row[pick][0]
            points.append((cuts, float(found.figures[place, 0])))
        return points

    @cached_property
    def harms(self) -> Array:
        return np.array([harm for _, harm in self._points])

    @cached_property
    def works(self) -> Array:
        """As shares of the base's."""
        share = self.pruner.work.share
        return np.array([share(cuts) / share(self.base) for cuts, _ in self._points])

    def cuts(self, place: int) -> Cuts:
        return self._points[place][0]

    def within(self, work: float) -> int:
        """The place of the least harm for this work, or else of the least work."""
        return int(np.argmax(self.works <= max(work, self.works.min())))

    def keeping(self, share: float) -> Cuts:
        """Of the work of the heads and channels."""
        sites = list(self.pruner.sites)
        shares = [self.pruner.work.share(Cuts(cuts.widths), sites) for cuts, _ in self._points]
        if share < min(shares):
            raise InputError(
                f"--prune-width {share:g} is less than this model can keep. "
                f"The least is {math.ceil(100 * min(shares)) / 100:g}."
            )
        return self.cuts(int(np.argmax(np.array(shares) <= share)))


def fastest_holding(ladder: Ladder, start: Allocation, runs: Runs) -> list[Room]:
    """The most speed that holds the goal, and then less. `start` is for the ladder's base.

    Pruning and quantization share the harm that is allowed. Finer precisions leave more of it to
    pruning, so each point of their frontier is tried with the cuts that fit beside it.
    """
    pruner, seen = ladder.pruner, list[Standing]()
    quantized = runs.measured(
        start.quantizer.build(start.choices).model, False, runs.check.arithmetic
    )
    both, first = noise_of(quantized.closeness_db), 0.0
    if ladder.base:
        first = noise_of(runs.measured(pruner.pruned(ladder.base).model, False).closeness_db)
    rounding, times = _precisions(start, max(both - first, both / 20))
    allowed = min(both / runs.goal.excess(quantized), first + noise_of(DEFAULT_FLOOR_DB))
    # Each trial corrects the estimates, and the next lies between what held and what did not.
    harms, low, high, held = ladder.harms, 0.0, 1 - WORTHWHILE, list[Room]()
    for _ in track(range(_TRIALS), "pruning"):
        fits = first + harms[:, None] + rounding <= _AIM * allowed
        costs = np.where(fits, ladder.works[:, None] * times, np.inf)
        place, precision = map(int, np.unravel_index(costs.argmin(), costs.shape))
        if costs.min() <= low:
            place = ladder.within((low + high) / 2 / times[precision])
        if not (fits.any() and low < (cost := ladder.works[place] * times[precision]) < high):
            break
        seen.append(runs.measured(pruner.pruned(cuts := ladder.cuts(place)).model))
        harm, excess = noise_of(seen[-1].closeness_db), runs.goal.excess(seen[-1], seen)
        log.debug("%.0f%% of the work takes %.2f of the room", 100 * ladder.works[place], excess)
        allowed = harm / np.clip(excess, 1 / _MOST_STEP, _MOST_STEP)
        relative = ladder.harms / (ladder.harms[place] + 1e-30)
        harms = max(harm - first, harm / 20) * relative**_MEASURED_POWER
        if harm + rounding[precision] > allowed:
            low = cost
            continue
        high, room_db = cost - WORTHWHILE / 2, decibels(1, allowed - harm)
        safer = int(np.searchsorted(harms, harms[place] / _SAFER)) - 1
        held = [Room(cuts, room_db)]
        held += [Room(ladder.cuts(safer), room_db)] * bool(ladder.works[safer] < 1 - 2 * WORTHWHILE)
    return held


def _precisions(start: Allocation, noise: float) -> tuple[Array, Array]:
    """The harm and the relative time of each point of the frontier, given the chosen one's harm."""
    chosen = next((x for x in start.frontier if x.chosen), None)
    if chosen is None:
        return np.array([noise]), np.ones(1)
    harms = [noise * noise_of(x.closeness_db - chosen.closeness_db) for x in start.frontier]
    return np.array(harms), np.array([chosen.speedup / x.speedup for x in start.frontier])
