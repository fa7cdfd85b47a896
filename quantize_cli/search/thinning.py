"""The cuts that do least harm for the work that they save."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise, product

import numpy as np
import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.numerics.affine import noise_of
from quantize_cli.numerics.tensors import Array
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.pruner import Pruner
from quantize_cli.prune.widths import Surgery
from quantize_cli.runtime.session import RunError
from quantize_cli.search.frontier import Menu, frontier_of
from quantize_cli.search.runs import Runs
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import log, track
from quantize_cli.tasks.signal import Signal

_PROBED_ERROR = 1e-3  # Of a site's whole output. A smaller one says nothing about larger ones.
_SMALL_ERROR = 1 / 6  # Of the probed one.
_TOKEN_SHARES, _PROBED_SHARE = (0.9, 0.8, 0.7, 0.6, 0.5, 0.45, 0.4, 0.3, 0.2), 0.5
_TOKEN_POWER = 2.5  # The harm grows about so with the share that is gone, since the idle go first.
_TOKEN_PARTS, _MOST_SELECTIONS = 6, 3

Steps = list[tuple[Cuts, float]]
"""One site's or one layer's, each with its harm."""


def noise_on_few(model: ir.Model, runs: Runs, times: int = 1) -> float:
    """Of the outputs, by their mean error. One near tie would decide a task's loss, or a square."""
    answers, _ = runs.trials.answers(model, runs.arithmetic, times * runs.few)
    judge, errors = runs.trials.judge, []
    for exact, sample, answer in zip(judge.reference, judge.samples, answers, strict=False):
        found = Signal([exact], [sample], judge.setup).qualities([answer], proves=False)
        read = [x for x in found if judge.task and x.name in judge.task.outputs] or found
        errors.append(noise_of(max(min(x.pooled_sqnr_db for x in read), 0) / 2))
    return float(np.mean(errors)) ** 2


def width_options(pruner: Pruner, runs: Runs) -> Iterator[Steps]:
    """One run shows a site's harm at half its width, and its own error tells that at the others.

    Harm grows with the square of a large error. Some models absorb a small one, and others pass
    it on in proportion: one more run, with a small error at every site, shows which.
    """
    surgery, probes = pruner.surgery, dict[str, tuple[float, dict[int, float]]]()
    halves = [{name: _telling_width(surgery, name)} for name in surgery.sites]
    models = ordered_map(surgery.narrowed, halves, surgery.threads)
    for half, model in track(zip(halves, models, strict=True), "weighing widths", len(halves)):
        ((name, width),) = half.items()
        try:
            harm, errors = noise_on_few(model, runs), surgery.errors(name)
        except RunError as error:  # The export works out some size in a way that no cut follows.
            log.debug("%s stays whole: %s", name, error)
            continue
        probes[name] = harm, {x: y / (errors[width] + 1e-15) for x, y in errors.items()}
    # No site may drown the others.
    level = _SMALL_ERROR * float(np.median([harm for harm, _ in probes.values()] or [0]))
    small = {
        name: min(x for x, y in sizes.items() if y <= _SMALL_ERROR and y * harm <= level)
        for name, (harm, sizes) in probes.items()
    }
    linear = sum(harm * sizes[small[name]] for name, (harm, sizes) in probes.items())
    passed = noise_on_few(surgery.narrowed(small), runs) / linear if linear else 1
    log.debug("small errors do %.2f of their share of the harm", passed)
    for name, (harm, sizes) in probes.items():
        narrower = ((x, y) for x, y in sizes.items() if x < surgery.sites[name].count)
        yield [(Cuts({name: x}), harm * max(passed * y, y * y)) for x, y in narrower]


def _telling_width(surgery: Surgery, name: str) -> int:
    site, errors = surgery.sites[name], surgery.errors(name)
    least = _PROBED_ERROR * errors[min(errors)]
    telling = (x for x in site.widths if 2 * x <= site.count and errors[x] >= least)
    return next(telling, site.widths[-1])


def token_options(pruner: Pruner, runs: Runs) -> Iterator[Steps]:
    """All schedules are one row, since each selection has only what the earlier ones left."""
    gains, schedules = dict[int, float](), Steps()
    for number in track(pruner.token_layers(_TOKEN_PARTS), "weighing tokens"):
        # A few of these decide the whole schedule, where the errors of many sites average out.
        harm = noise_on_few(pruner.pruned(Cuts({}, {number: _PROBED_SHARE})).model, runs, times=3)
        gains[number] = harm / (1 - _PROBED_SHARE) ** _TOKEN_POWER
    for count in range(1, _MOST_SELECTIONS + 1):
        for layers, left in product(combinations(gains, count), combinations(_TOKEN_SHARES, count)):
            steps = dict(zip(layers, pairwise((1, *left)), strict=True))
            shares = {n: round(after / before, 2) for n, (before, after) in steps.items()}
            added = np.diff([(1 - x) ** _TOKEN_POWER for x in (1, *left)])
            schedules.append((Cuts({}, shares), float(added @ [gains[n] for n in layers])))
    yield schedules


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
