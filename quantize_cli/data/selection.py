"""Which samples fit, which choose and which check. Related samples stay on one side."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from quantize_cli.data.copies import copy_groups, sketch_of
from quantize_cli.data.sample import Context, Sample, Split
from quantize_cli.drivers.answers import kept
from quantize_cli.graph.store import INLINE_BYTES
from quantize_cli.numerics.tensors import Array, hash_feed
from quantize_cli.support.lazy import evenly
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track
from quantize_cli.verdict.loudness import Loudness, loudness_of

HOLD_OUT_FROM = 16  # With fewer, calibration cannot spare any.
HOLD_OUT_ONE_IN = 8  # More steady the verdict, and leave fewer to calibrate.
HOLD_OUT_AT_MOST = 32  # More narrow an SQNR little, and each costs two runs.
_HALVE_FROM = 4  # For a gate, which needs evidence, and for sequences, which have many steps.
_ENOUGH_TO_CALIBRATE = 32  # A task or a gate takes up to half of the others.
_CHECK_ONE_TEXT_IN = 4
_CHECK_ONE_REFIT_IN = 4  # Pruning needs the others for its rows.
_CACHE_BYTES = 1 << 30
_LIST = 8  # Documents of one query. More give more pairs, from fewer queries.
_LEAST_TO_CHOOSE, _MOST_TO_CHOOSE = 4, 64


@dataclass(frozen=True, slots=True)
class Pick:
    index: int
    sample: Sample
    identity: str
    sketch: dict[str, Array] = field(default_factory=dict, compare=False)
    loudness: Loudness = field(default_factory=dict, compare=False)
    group: Hashable = None
    """The same for near copies, and for the parts of one document, recording or query."""
    original: int = 0
    """The same for near copies alone."""


@dataclass(frozen=True)
class Selection:
    calibration: Sequence[Pick]
    check: Sequence[Pick]
    held_out: bool


def hold_out(samples: Sequence[Sample], context: Context, counts_events: bool = False) -> Selection:
    (picks,) = grouped(spread(samples, context, context.options.samples))
    groups, is_dear = _groups(picks), context.sequences or context.options.is_gated
    least = _HALVE_FROM if is_dear else HOLD_OUT_FROM
    if len(picks) < least:
        return _nothing_held_out(picks, f"there are under {least} samples", context)
    if len(groups) < _HALVE_FROM:
        return _nothing_held_out(picks, "the samples are mostly copies of each other", context)
    count = min(len(groups) // HOLD_OUT_ONE_IN, HOLD_OUT_AT_MOST)
    if counts_events or is_dear:
        enough = _ENOUGH_TO_CALIBRATE // (_LIST if context.in_lists else 1)
        count = min(len(groups) // 2, max(len(groups) - enough, len(groups) // 4))
    if context.continues_text and not is_dear:  # Each token is evidence.
        count = len(groups) // _CHECK_ONE_TEXT_IN
    if counts_events and context.options.is_gated:  # A count proves little on few samples.
        count = max(count, len(groups) - 2 * _ENOUGH_TO_CALIBRATE)
    if context.options.refits:
        count = min(count, len(groups) // (2 if context.options.is_gated else _CHECK_ONE_REFIT_IN))
    check, calibration = _parted(picks, groups[: max(count, 2)])
    return Selection(in_order(calibration), in_order(check), held_out=True)


def own_selection(samples: Sequence[Sample], context: Context, is_gated: bool = False) -> Selection:
    """Of texts that the model wrote, genre by genre. Each genre has its share on both sides."""
    picks = [
        replace(_pick(samples, 0, n), group=f"own {n}", original=n) for n in range(len(samples))
    ]
    if len(picks) < _HALVE_FROM:
        return _nothing_held_out(picks, f"there are under {_HALVE_FROM} samples", context)
    count = len(picks) // (2 if is_gated else _CHECK_ONE_TEXT_IN)
    check, calibration = _parted(picks, evenly(_groups(picks), count))
    # Rounding holds back the last rows, which must not be all of one genre.
    mixed = [calibration[place] for place in _shuffled(len(calibration), 0)]
    return Selection(mixed, check, held_out=True)


def apart_from(samples: Sequence[Sample], check: Sequence[Pick], context: Context) -> Selection:
    """Calibration samples that are not among the evaluation samples `check`, or like them."""
    wanted, known = min(context.options.samples, len(samples)), {x.identity for x in check}
    found, missing = list[Pick](), wanted
    for pick in _identify(samples, _drawn(samples, context), context, wanted):
        found.append(pick)
        if not (missing := missing - (pick.identity not in known)):
            break
    found, check = grouped(found, check)
    shared, fresh = _parted(found, held := _groups(check))
    if len(fresh) >= min(wanted, HOLD_OUT_FROM):
        if shared:
            context.notes.append(
                f"Evaluation samples were kept out of calibration: {len(shared)} occur in both."
            )
        return Selection(in_order(fresh), in_order(check), held_out=True)

    share = 3 if context.options.refits else 2  # Pruning wants many more, but so does its gate.
    taken = _groups(shared)[: min(wanted - len(fresh), len(held) // share)]
    if not fresh and not taken:
        return _nothing_held_out(check, "the one evaluation sample is all the data", context)
    moved, rest = _parted(shared, taken)[0][: wanted - len(fresh)], _parted(check, taken)[1]
    context.notes.append(
        f"The calibration and evaluation data overlap, so the samples in both were divided: "
        f"{len(moved)} calibrate, and evaluation uses {len(rest)} others."
    )
    return Selection(in_order(fresh + moved), in_order(rest), held_out=True)


def fit_and_choose(calibration: Sequence[Pick], counts_events: bool) -> tuple[list[int], Split]:
    """The places of those that weights are fitted to, and others on which a search judges.

    Ranges come from all of them: two numbers cannot be fitted to a sample.
    """
    groups = _groups(sorted(calibration, key=lambda pick: pick.sample.genre or ""))
    count = len(groups) // (3 if counts_events else HOLD_OUT_ONE_IN)
    count = min(max(count, _LEAST_TO_CHOOSE), _MOST_TO_CHOOSE)
    chosen = set(evenly(groups, count) if len(groups) >= 3 * _LEAST_TO_CHOOSE else ())
    distinct = {pick.original: place for place, pick in enumerate(calibration)}.values()
    fit = sorted(place for place in distinct if calibration[place].group not in chosen)
    mixed = [calibration[place] for place in np.random.default_rng(0).permutation([*distinct])]
    mixed.sort(key=lambda pick: pick.group not in chosen)
    genres = [pick.sample.genre for pick in mixed]
    # The genres take turns, since a search may read only the first few.
    turns = {
        x.index: genres[:n].count(x.sample.genre) for n, x in enumerate(mixed) if x.sample.genre
    }
    mixed.sort(key=lambda pick: (pick.group not in chosen, turns.get(pick.index, 0)))
    return fit, split_of(mixed, len(fit))


def halve(picks: Sequence[Pick], seed: int) -> tuple[list[Pick], list[Pick]]:
    groups = _groups(picks)
    return _parted(picks, [groups[i] for i in _shuffled(len(groups), seed)[: len(groups) // 2]])


def grouped(*parts: Sequence[Pick]) -> list[list[Pick]]:
    """The same picks, each with its group among them all."""
    picks = [pick for part in parts for pick in part]
    copies = copy_groups([x.sketch for x in picks], [x.identity for x in picks])
    origins = [picks[first].sample.origin for first in copies]
    # With a few documents, the model is meant for those, and their parts are the samples.
    are_many = len(set(origins)) >= HOLD_OUT_FROM
    found = (
        replace(pick, group=(are_many and origin) or first, original=first)
        for pick, first, origin in zip(picks, copies, origins, strict=True)
    )
    return [[next(found) for _ in part] for part in parts]


def split_of(picks: Sequence[Pick], fitted: int = 0) -> Split:
    samples, groups = [x.sample for x in picks], [x.group for x in picks]
    return Split(samples, groups, [x.loudness for x in picks], fitted)


def spread(samples: Sequence[Sample], context: Context, count: int, skip: int = 0) -> list[Pick]:
    """The next so many of one shuffled order."""
    chosen = _drawn(samples, context)[skip : skip + count]
    return list(
        track(_identify(samples, chosen, context, len(chosen)), "Reading samples", len(chosen))
    )


def in_order(picks: Iterable[Pick]) -> list[Pick]:
    return sorted(picks, key=lambda pick: pick.index)


def _groups(picks: Iterable[Pick]) -> list[Hashable]:
    return list(dict.fromkeys(pick.group for pick in picks))


def _parted(picks: Sequence[Pick], groups: Iterable[Hashable]) -> tuple[list[Pick], list[Pick]]:
    """Those in these groups, and the others."""
    named = set(groups)
    return [x for x in picks if x.group in named], [x for x in picks if x.group not in named]


def _nothing_held_out(picks: Sequence[Pick], reason: str, context: Context) -> Selection:
    context.notes.append(
        f"No sample was held out, as {reason}: the figures are from the calibration samples."
    )
    return Selection(in_order(picks), in_order(picks), held_out=False)


def _drawn(samples: Sequence[Sample], context: Context) -> Array:
    """In a shuffled order or, for a ranking, a few of one query and then a few of the next."""
    order = _shuffled(len(samples), context.options.seed)
    if not context.in_lists:
        return order
    counts, queries, keys = Counter[object](), dict[object, int](), []
    for query in (samples[int(index)].origin for index in order):
        keys.append((counts[query] // _LIST, queries.setdefault(query, len(queries))))
        counts[query] += 1
    return np.asarray(order[np.lexsort(np.transpose(keys)[::-1])])


def _shuffled(count: int, seed: int) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    return np.random.default_rng(abs(seed)).permutation(count)


def _identify(
    samples: Sequence[Sample], indices: Array, context: Context, count: int
) -> Iterator[Pick]:
    room = _CACHE_BYTES / max(count, 1)
    return ordered_map(partial(_pick, samples, room), map(int, indices), context.options.threads)


def _pick(samples: Sequence[Sample], room: float, index: int) -> Pick:
    feed = (sample := samples[index]).read()
    identity = sample.digest() if sample.digest else hash_feed(feed)
    # A picture or a sound takes longer to decode than to read back, and every pass needs it.
    if sample.digest and INLINE_BYTES < sum(x.nbytes for x in feed.values()) < room:
        sample = replace(sample, read=partial(kept([feed], 0).__getitem__, 0))
    return Pick(index, sample, identity, sketch_of(feed), loudness_of(feed))
