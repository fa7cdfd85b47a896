"""Choosing which samples calibrate and which judge, so that none does both."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantize_cli.data.sample import Context, Sample
from quantize_cli.support.progress import track

HOLD_OUT_FROM = 16  # With fewer, calibration cannot spare any.
HOLD_OUT_ONE_IN = 8  # More steady the verdict, and leave fewer to calibrate.
HOLD_OUT_AT_MOST = 32  # More narrow an SQNR little, and each costs two runs.
_SEQUENCES_FROM = 4  # Each has many steps, so a few calibrate well.
_ENOUGH_TO_CALIBRATE = 32  # A task's verdict counts events, and takes up to half of the others.


@dataclass(frozen=True, slots=True)
class Pick:
    index: int
    sample: Sample
    identity: str


@dataclass(frozen=True)
class Selection:
    calibration: Sequence[Pick]
    check: Sequence[Pick]
    held_out: bool


def hold_out(samples: Sequence[Sample], context: Context, for_task: bool = False) -> Selection:
    picks = spread(samples, context.options.samples, context.options.seed)
    least = _SEQUENCES_FROM if context.sequences else HOLD_OUT_FROM
    if len(picks) < least:
        return _nothing_held_out(picks, f"there are under {least} samples", context)
    count = min(len(picks) // HOLD_OUT_ONE_IN, HOLD_OUT_AT_MOST)
    if for_task or context.sequences:
        count = min(len(picks) // 2, max(len(picks) - _ENOUGH_TO_CALIBRATE, len(picks) // 4))
    check = picks[:count]
    held = {pick.identity for pick in check}
    calibration = [pick for pick in picks[count:] if pick.identity not in held]
    if len(calibration) < len(picks) // (4 if for_task or context.sequences else 2):
        return _nothing_held_out(picks, "the samples are mostly copies of each other", context)
    if copies := len(picks) - count - len(calibration):
        context.notes.append(f"Copies of held-out samples were kept out of calibration: {copies}.")
    return Selection(in_order(calibration), in_order(check), held_out=True)


def apart_from(samples: Sequence[Sample], check: Sequence[Pick], context: Context) -> Selection:
    """Calibration samples that are not among the evaluation samples `check`."""
    wanted = min(context.options.samples, len(samples))
    held = {pick.identity for pick in check}
    fresh: list[Pick] = []
    shared: list[Pick] = []
    for pick in _identify(samples, _shuffled(len(samples), context.options.seed)):
        (shared if pick.identity in held else fresh).append(pick)
        if len(fresh) == wanted:
            break
    if len(fresh) >= min(wanted, HOLD_OUT_FROM):
        if shared:
            context.notes.append(
                f"Evaluation samples were kept out of calibration: {len(shared)} occur in both."
            )
        return Selection(in_order(fresh), in_order(check), held_out=True)
    moved = shared[: min(wanted - len(fresh), len(held) // 2)]
    if not fresh and not moved:
        return _nothing_held_out(check, "the one evaluation sample is all the data", context)
    taken = {pick.identity for pick in moved}
    rest = [pick for pick in check if pick.identity not in taken]
    context.notes.append(
        f"The calibration and evaluation data overlap, so the samples in both were divided: "
        f"{len(moved)} calibrate, and evaluation uses {len(rest)} others."
    )
    return Selection(in_order(fresh + moved), in_order(rest), held_out=True)


def halve(picks: Sequence[Pick], seed: int) -> tuple[list[Pick], list[Pick]]:
    """Two halves, with all copies of a sample on one side."""
    distinct = list(dict.fromkeys(pick.identity for pick in picks))
    first = {distinct[index] for index in _shuffled(len(distinct), seed)[: len(distinct) // 2]}
    return [p for p in picks if p.identity in first], [p for p in picks if p.identity not in first]


def spread(samples: Sequence[Sample], count: int, seed: int) -> list[Pick]:
    chosen = _shuffled(len(samples), seed)[:count]
    return list(track(_identify(samples, chosen), "Reading samples", len(chosen)))


def in_order(picks: Iterable[Pick]) -> list[Pick]:
    return sorted(picks, key=lambda pick: pick.index)


def _nothing_held_out(picks: Sequence[Pick], reason: str, context: Context) -> Selection:
    context.notes.append(
        f"No sample was held out, as {reason}: the figures are from the calibration samples."
    )
    return Selection(in_order(picks), in_order(picks), held_out=False)


def _shuffled(count: int, seed: int) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    return np.random.default_rng(abs(seed)).permutation(count)


def _identify(samples: Sequence[Sample], indices: Iterable[np.int64]) -> Iterator[Pick]:
    for index in map(int, indices):
        sample = samples[index]
        yield Pick(index, sample, sample.identity())
