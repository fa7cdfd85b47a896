"""How far up a ladder of cuts a model can go: by a goal, or by the user's labels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from quantize_cli.drivers.answers import kept
from quantize_cli.numerics.affine import decibels, noise_of
from quantize_cli.numerics.tensors import Array
from quantize_cli.prune.cuts import Cuts
from quantize_cli.recipe.options import DEFAULT_FLOOR_DB
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.runs import Runs
from quantize_cli.search.thinning import Ladder
from quantize_cli.support.progress import log, track
from quantize_cli.tasks.judge import Standing

WORTHWHILE = 0.05  # Of the time. For less, a model is not fitted to the user's samples.
_TRIALS, _AIM, _RECALIBRATED = 3, 0.9, 1.25
_MOST_STEP, _NEAR = 6, 4  # Times the harm.
_SAFER = 2.5  # Times less harm, for a second try, and from one rung to the next.
_FIRST_RUNG_DB, _RUNGS = 30.0, 5
_ROUNDING_SHARE = 1 / 6  # Of pruning's harm. Rounding that adds no more changes few verdicts.


class Room(NamedTuple):
    cuts: Cuts
    quantization_db: float
    """How close the quantized model must then be to the pruned one."""


def fastest_proven(ladder: Ladder, runs: Runs, limit: float) -> list[Room]:
    """The most speed for which the labels prove a drop under `limit`, and then less.

    The rungs are fixed before any label is read, and the first that fails ends the climb. So
    all the labels can judge each, with no correction for having tried several.
    """
    trials, harms, held = runs.check.trials, ladder.harms, list[Room]()
    first = max(harms[ladder.within(1 - 2 * WORTHWHILE)], noise_of(_FIRST_RUNG_DB))
    places = np.searchsorted(harms, first * _SAFER ** np.arange(_RUNGS), "right") - 1
    for place in track(np.unique(places[ladder.works[places] < 1 - WORTHWHILE]), "pruning"):
        model = ladder.pruner.pruned(cuts := ladder.cuts(place)).model
        if runs.goal.excess(standing := runs.measured(model)) > 1:
            break
        score = trials.judge.score(kept(trials.answers(model, "all")[0]), with_interval=True)
        assert score is not None, "a run with no score is refused before it starts"
        log.debug("%.0f%% of the work drops up to %.2f%%", 100 * ladder.works[place], score.high)
        if not score.high <= _AIM * limit:
            break
        harm = noise_of(standing.closeness_db)
        held.insert(0, Room(cuts, decibels(1, _ROUNDING_SHARE * harm)))
    return held[:2]


def fastest_holding(ladder: Ladder, start: Allocation, runs: Runs) -> list[Room]:
    """The most speed that holds the goal, and then less. `start` is for the ladder's base.

    Pruning and quantization share the harm that is allowed. Finer precisions leave more of it to
    pruning, so each point of their frontier is tried with the cuts that fit beside it.
    """
    pruner, works, seen = ladder.pruner, ladder.works, dict[int, Standing]()
    quantized = runs.measured(
        start.quantizer.build(start.choices).model, False, runs.check.arithmetic
    )
    both, first = noise_of(quantized.closeness_db), 0.0
    if ladder.base:
        first = noise_of(runs.measured(pruner.pruned(ladder.base).model, False).closeness_db)
    rounding, times = _precisions(start, max(both - first, both / 20))
    # The start has met its own goal, so cuts that do less harm than it does deserve a trial.
    allowed = min(both / min(runs.goal.excess(quantized), 0.5), first + noise_of(DEFAULT_FLOOR_DB))
    shares = (first + ladder.harms) / allowed  # Of the room, until trials correct them.

    def fastest(among: Array) -> int | None:
        fits = among[:, None] & (shares[:, None] + rounding / allowed <= _AIM)
        costs = np.where(fits, works[:, None] * times, np.inf).min(axis=1)
        return int(costs.argmin()) if costs.min() < 1 - WORTHWHILE else None

    def is_known(place: int) -> bool:
        """Whether a trial had about this work, or there is a near one on each side."""
        near = [x for x in seen if 1 / _NEAR < shares[x] / shares[place] < _NEAR]
        is_close = any(abs(works[x] - works[place]) < WORTHWHILE / 2 for x in seen)
        return is_close or (bool(near) and min(near) < place < max(near))

    for _ in track(range(_TRIALS), "pruning"):
        if (place := fastest(works < 1 - WORTHWHILE)) is None or is_known(place):
            break
        seen[place] = runs.measured(pruner.pruned(ladder.cuts(place)).model)
        # Further from the goal than this, a trial does not tell how far it is.
        found = {
            x: np.clip(runs.goal.excess(y, [*seen.values()]), 1 / _MOST_STEP, _MOST_STEP)
            for x, y in sorted(seen.items())
        }
        log.debug("%.0f%% of the work takes %.2f of the room", 100 * works[place], found[place])
        nearest = min(found, key=lambda x: abs(np.log(found[x])))
        allowed = noise_of(seen[nearest].closeness_db) / found[nearest]
        shares = _through(found, ladder.harms + first)
    # Between two trials, or just short of one, the estimates are as good as another.
    tried = works[list(seen)]
    is_sure = (works >= tried.min(initial=1)) & (works < tried.max(initial=0) + WORTHWHILE / 2)
    if (place := fastest(is_sure & (works < 1 - WORTHWHILE))) is None:
        return []
    safer = max(int(np.searchsorted(shares, shares[place] / _SAFER)) - 1, 0)
    tries = [place, safer] if works[safer] < 1 - 2 * WORTHWHILE else [place]
    # The same precisions must pass again, though each calibration gives a little more or less.
    left = allowed * (1 - shares[place]) * _RECALIBRATED
    return [Room(ladder.cuts(x), decibels(1, left)) for x in tries]


def _through(measured: Mapping[int, float], harms: Array) -> Array:
    """A rising curve over the estimated harms, through the figures measured at some places."""
    known = np.log(harms[list(measured)] + 1e-30)
    logs = np.maximum.accumulate(np.log(list(measured.values())))
    wanted = np.log(harms + 1e-30)
    beyond = wanted - wanted.clip(known[0], known[-1])
    return np.asarray(np.exp(np.interp(wanted, known, logs) + beyond))


def _precisions(start: Allocation, noise: float) -> tuple[Array, Array]:
    """The harm and the relative time of each point of the frontier, given the chosen one's harm."""
    chosen = next((x for x in start.frontier if x.chosen), None)
    if chosen is None:
        return np.array([noise]), np.ones(1)
    harms = [noise * noise_of(x.closeness_db - chosen.closeness_db) for x in start.frontier]
    return np.array(harms), np.array([chosen.speedup / x.speedup for x in start.frontier])
