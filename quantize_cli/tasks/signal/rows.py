"""Pairs the rows of two answers, where NonMaxSuppression or TopK has put them in order."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed

_WIDEST_ROW = 256  # Wider rows, such as masks, follow the pairing and are too slow to decide it.
_MOST_ROWS = 4096  # Pairing takes the square of this in time and memory.


@dataclass(frozen=True)
class RowGroup:
    """Outputs that have one row each for the same things, such as boxes, scores and classes."""

    axis: int
    """0, or 1 where a batch axis comes first."""
    names: tuple[str, ...]


def row_groups(
    reference: Sequence[Feed], samples: Sequence[Feed], selected: Collection[str]
) -> list[RowGroup]:
    if not selected:
        return []
    batches = [next((len(x) for x in sample.values() if x.ndim), 1) for sample in samples]
    shapes = [{name: answer[name].shape for name in selected} for answer in reference]
    groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name in sorted(selected):
        own = [shape[name] for shape in shapes]
        axis = int(all(len(x) > 1 and x[0] == n for x, n in zip(own, batches, strict=True)))
        if all(len(shape) > axis and shape[axis] <= _MOST_ROWS for shape in own):
            groups[axis, *(shape[axis] for shape in own)].append(name)
    return [RowGroup(key[0], tuple(names)) for key, names in groups.items()]


def matched(exact: Feed, found: Feed, groups: Iterable[RowGroup]) -> tuple[Feed, Feed]:
    """Both answers with partners in the same row. A row with no partner faces zeros."""
    exact, found = dict(exact), dict(found)
    for group in groups:
        sides = [
            [side[name] if group.axis else side[name][None] for name in group.names]
            for side in (exact, found)
        ]
        if not _comparable(*sides):
            continue
        batch = [
            _paired(*([x[i] for x in side] for side in sides)) for i in range(len(sides[0][0]))
        ]
        for place, name in enumerate(group.names if batch else ()):
            for side, rows in zip((exact, found), zip(*batch, strict=True), strict=True):
                side[name] = np.stack([r[place] for r in rows]) if group.axis else rows[0][place]
    return exact, found


def _comparable(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    alike = all(
        a.ndim == b.ndim and a.shape[2:] == b.shape[2:] for a, b in zip(ours, theirs, strict=True)
    )
    counts = {x.shape[:2] for x in theirs}
    return alike and len(counts) == 1 and len(ours[0]) == len(theirs[0])


def _paired(ours: Sequence[Array], theirs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """The nearest rows are paired first. Each side's leftovers come after all the pairs."""
    distance = np.zeros((len(ours[0]), len(theirs[0])))
    for a, b in zip(ours, theirs, strict=True):
        if distance.size and a[0].size <= _WIDEST_ROW:
            distance += _distances(a.reshape(len(a), -1), b.reshape(len(b), -1))
    if not distance.any():  # Nothing tells the rows apart, so they keep their order.
        return list(ours), list(theirs)
    left, right = list(range(len(ours[0]))), list(range(len(theirs[0])))
    pairs: list[tuple[int, int]] = []
    while left and right:
        part = distance[np.ix_(left, right)]
        nearest, back = part.argmin(axis=1), part.argmin(axis=0)
        mutual = [(left[i], right[j]) for i, j in enumerate(nearest) if back[j] == i]
        pairs += mutual
        left = sorted(set(left) - {i for i, _ in mutual})
        right = sorted(set(right) - {j for _, j in mutual})
    first, second = ([pair[side] for pair in pairs] for side in (0, 1))
    return [a[first + left] for a in ours], [b[second + right] for b in theirs]


def _distances(ours: Array, theirs: Array) -> Array:
    """Squared, with each column in units of its own size. Labels are the same or not."""
    if ours.dtype.kind != "f":
        return np.asarray((ours[:, None] != theirs[None]).mean(axis=2))
    ours, theirs = (np.nan_to_num(x.astype(np.float32)).astype(float) for x in (ours, theirs))
    size = np.sqrt(np.square(ours).mean(axis=0)) + 1e-30
    ours, theirs = ours / size, theirs / size
    squares = np.square(ours).sum(axis=1)[:, None] + np.square(theirs).sum(axis=1)
    return np.asarray(squares - 2 * ours @ theirs.T)
