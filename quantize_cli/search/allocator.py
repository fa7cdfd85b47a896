"""Picks a point of the frontier, and confirms or corrects it by a few runs of the whole job."""

import math
from dataclasses import replace

import numpy as np

from quantize_cli.graph.save import size_on_disk
from quantize_cli.numerics.affine import decibels
from quantize_cli.plan.costs import time_of
from quantize_cli.search.cost_table import HARM, NEAR_ENOUGH, CostTable, offers_of
from quantize_cli.search.harm import HarmMeter, guessed
from quantize_cli.search.options import DB_FOR_TIME, MODEL_OPTIONS
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.runs import Runs
from quantize_cli.support.progress import track

_AMPLE_DB = 32.0  # A model with this SQNR is not slowed down for more.
_WORTHWHILE = 0.02  # Of the time or the size. A smaller gain is not worth a trial, or any accuracy.
_FIRST_STEP = 0.15  # Of the time or the size.
_AIM_UNDER = 0.1  # Of the harm, so that a near miss is not followed by another.
_UNNAMED = 1.1  # A limit on one of time and size may spend this much of the other.
_SECOND_TRY = 2  # Times less harm than seems enough, since there is no third.
_TIMING_ROOM = 1.03  # The final timing is another one, and must pass too.


def allocated(start: Allocation, runs: Runs, blocks: int | None = None) -> Allocation:
    """Given `blocks`, harm is measured even if the goal holds, and only precisions change."""
    recipe, is_analysis, given = runs.check.recipe, blocks is not None, start
    start = start if is_analysis else _with_model_options(start, runs)
    share, gates = recipe.strategy.raisable_share, recipe.gates
    has_limits = (gates.max_size, gates.min_speedup) != (None, None)
    reason = "as accurate as the limits allow" if has_limits else runs.goal.reason
    offers = offers_of(start, reason, only_to_8_bits=share is not None)
    measures = is_analysis or has_limits or runs.excess(start) > 1
    meter = HarmMeter(start, offers, runs)
    harms = meter.measured(blocks or recipe.effort.blocks) if measures else guessed(start)
    table = CostTable(
        start, offers, harms, share, recipe.strategy.float_where_faster and not is_analysis
    )
    chosen = start if runs.excess(start) <= 1 else _cheapest(table, runs)
    chosen = _most_faithful(table, runs, chosen) if has_limits else chosen
    alone = {n: decibels(1, harms[n][x[0].precision]) for n, x in offers.items() if measures}
    frontier = table.plotted(chosen, runs.standing(chosen).closeness_db)

    def safer(excess: float) -> Allocation:
        least_db = runs.standing(chosen).closeness_db + decibels(_SECOND_TRY * excess, 1)
        runs.goal = replace(runs.goal, least_db=least_db)
        return replace(allocated(given, runs), safer=None)

    # A miss is not for lack of precision where the model was pruned, or is amply close.
    is_futile = runs.is_pruned or runs.standing(chosen).closeness_db > runs.goal.ample_db
    again = None if runs.excess(chosen) > 1 or is_futile else safer
    return replace(chosen, alone_db=alone, runs=runs.count, frontier=frontier, safer=again)


def _with_model_options(best: Allocation, runs: Runs) -> Allocation:
    """Each is taken if its time is worth less than the needed accuracy, or the reverse."""
    times = best.quantizer.times
    whole = time_of(times, best.choices) or 1
    # A task says how much accuracy is enough, and pruning that speed comes first.
    wants_more = runs.trials.judge.sqnr_steers and not runs.is_pruned

    def lacking(allocation: Allocation) -> float:
        under_db = (_AMPLE_DB - runs.standing(allocation).closeness_db) * wants_more
        return max(10 * math.log10(runs.excess(allocation)), under_db, 0) / DB_FOR_TIME

    for option in MODEL_OPTIONS:
        holds = runs.excess(best) <= 1
        if option.if_goal_holds in (holds, None):
            rival = option.applied(best, runs.trials)
            slower = (time_of(times, rival.choices) - time_of(times, best.choices)) / whole
            slower += _WORTHWHILE - option.saving
            is_better = slower < lacking(best) and slower + lacking(rival) < lacking(best)
            best = rival if is_better and (runs.excess(rival) <= 1 or not holds) else best
    return best


def _cheapest(table: CostTable, runs: Runs) -> Allocation:
    """That holds the goal, or else the nearest to it. The runs so far correct the estimates."""
    missed, held, cost, tried = table.start, None, table.cost, [table.start]
    # Short of a gate nothing is written, so only a floor has a reason to keep the weights small.
    last_resort = table.nearest(math.inf, may_grow=runs.goal.is_gate)
    for left in track(range(runs.check.recipe.effort.trials)[::-1], "confirming"):
        ends = [missed] if held is None else [held, missed]
        excesses, harms = np.log(
            [(runs.excess(x), table.figures_of(x)[HARM] + 1e-30) for x in ends]
        ).T
        budget = np.interp(-_AIM_UNDER, excesses, harms) if held else harms[0] - excesses[0]
        point = table.cheapest(math.exp(budget - _AIM_UNDER)) or last_resort
        if held and cost(point) > cost(held) - _WORTHWHILE:
            break
        # Far from the goal, the harm does not tell how far. The steps grow, and then halve.
        step = max(_FIRST_STEP, 2 * (cost(missed) - cost(table.start))) if left > 1 else math.inf
        most = (cost(missed) + cost(held)) / 2 if held else cost(missed) + step
        if cost(point) > most and cost(nearer := table.nearest(most)) > cost(missed):
            point = nearer
        elif cost(point) > most:
            point = min(point, table.cheapest(math.exp(harms[-1]) / 2) or point, key=cost)
        if point.is_like(missed):
            break
        held, missed = (point, missed) if runs.excess(point) <= 1 else (held, point)
        tried.append(point)
    least = min(map(runs.excess, tried))
    return held or min((x for x in tried if runs.excess(x) <= NEAR_ENOUGH * least), key=cost)


def _most_faithful(table: CostTable, runs: Runs, default: Allocation) -> Allocation:
    """Within `--min-speedup` and `--max-size`. Each measurement rescales the estimates."""
    check, point, seen = runs.check, default, list[tuple[float, float, Allocation]]()
    unnamed = _UNNAMED * table.figures_of(default)[1:]
    unnamed[0] = unnamed[0] if check.format.precision.is_integer else np.inf
    for _ in track(range(check.recipe.effort.trials), "fitting the limits"):
        model, over = point.quantizer.finished(point.choices).model, np.full(2, np.nan)
        if check.gates.min_speedup is not None:
            (speed,) = check.speeds(check.source.model, model)
            over[0] = _TIMING_ROOM * check.gates.min_speedup / speed.low
        if check.gates.max_size is not None:
            over[1] = size_on_disk(model) / check.gates.max_size
        figures = table.figures_of(point)
        seen.append((max(np.nanmax(over), 1), figures[HARM], point))
        if check.recipe.pruning.is_auto and seen[-1][0] == 1:
            break  # What is spare does more good where less is pruned.
        point = table.most_faithful(np.where(np.isnan(over), unnamed, figures[1:] / over / 1.003))
        held, missed = ([x for by, _, x in seen if (by == 1) == side] for side in (True, False))
        if held and missed and any(point.is_like(other) for *_, other in seen):
            # The estimates lead in a circle, so what lies between the two is tried.
            between = (table.figures_of(held[-1]) + table.figures_of(missed[-1]))[1:] / 2
            point = table.most_faithful(np.where(np.isnan(over), unnamed, between))
        if any(point.is_like(other) for *_, other in seen):
            break
    return min(seen, key=lambda x: x[:2])[2]
