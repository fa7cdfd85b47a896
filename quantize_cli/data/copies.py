"""Finds near copies, such as the frames of one scene, which are one piece of evidence."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed

_SKETCH = 512  # Values for each input. More tell samples apart little better.
_NEAR = 0.05
"""A squared distance, as a share of that between unrelated samples: a correlation of 0.95."""
_BY_CHANCE = 0.01  # The share of unrelated samples that may be taken for copies.
_LEAST_VALUES = 8  # With fewer that vary, only exact copies can be told from chance.
_ROWS = 1024  # Compared with all others at once.


def sketch_of(feed: Feed) -> dict[str, Array]:
    """For each input: values at evenly spread places or, of tokens, the counts of their pairs."""
    sketch = {}
    for name, values in feed.items():
        if values.dtype.kind not in "fiub" or values.size == 0:
            continue
        if values.dtype.kind in "iu" and values.itemsize > 2:
            ids = values.ravel().astype(np.uint64)
            mixed = (np.roll(ids, 1) * np.uint64(1_000_003) + ids) * np.uint64(0x9E3779B97F4A7C15)
            bins = (mixed >> np.uint64(40)).astype(np.int64) % _SKETCH
            sketch[name] = np.sqrt(np.bincount(bins, minlength=_SKETCH), dtype=np.float32)
        else:
            # Steps of the golden ratio line up with no row or channel.
            places = (np.arange(_SKETCH) * 0.6180339887 % 1 * values.size).astype(int)
            some = values.ravel() if values.size <= _SKETCH else values.flat[places]
            sketch[name] = np.nan_to_num(some.astype(np.float32)).clip(-1e9, 1e9)
    return sketch


def copy_groups(sketches: Sequence[dict[str, Array]], identities: Sequence[Hashable]) -> list[int]:
    """For each sample, the place of the first one that a chain of near copies joins it to."""
    first: dict[Hashable, int] = {}
    groups = np.array([first.setdefault(x, place) for place, x in enumerate(identities)])
    distinct = np.array(list(first.values()), int)
    for one, others in _near_pairs(_table([sketches[place] for place in distinct])):
        if len(joined := np.unique(groups[distinct[[one, *others]]])) > 1:
            groups[np.isin(groups, joined)] = joined[0]
    return list(map(int, groups))


def _table(sketches: Sequence[dict[str, Array]]) -> Array:
    """A row for each sample, and a column for each value that varies, in units of its spread."""
    parts = [np.zeros((len(sketches), 0), np.float32)]
    for name in dict.fromkeys(name for sketch in sketches for name in sketch):
        part = np.zeros((len(sketches), _SKETCH), np.float32)
        for row, sketch in zip(part, sketches, strict=True):
            row[: len(sketch.get(name, ()))] = sketch.get(name, ())
        if (part := part[:, (part != part[:1]).any(axis=0)]).size:
            # A value that is rarely set must not outweigh all the others.
            spread = part.std(axis=0, dtype=np.float64)
            parts.append((part / spread.clip(np.median(spread))).astype(np.float32))
    return np.hstack(parts)


def _near_pairs(table: Array) -> Iterator[tuple[int, Array]]:
    """Near both about the mean, which all samples share, and about zero, as quiet ones are not."""
    if table.shape[1] < _LEAST_VALUES:
        return
    # In few dimensions, unrelated samples often lie close.
    limit = min(_NEAR, (_BY_CHANCE / len(table)) ** (2 / (table.shape[1] - 1)))
    centred = table - table.mean(axis=0, dtype=np.float64).astype(np.float32)
    about_mean, about_zero = (np.square(x).sum(axis=1) for x in (centred, table))
    for start in range(0, len(table), _ROWS):
        rows, earlier = slice(start, start + _ROWS), slice(start + _ROWS)
        sizes = about_mean[rows, None] + about_mean[earlier]
        distances = sizes - 2 * centred[rows] @ centred[earlier].T
        sizes = np.minimum(sizes, about_zero[rows, None] + about_zero[earlier])
        # Float32 cannot show a distance under a millionth of the sizes.
        near = np.tril(np.maximum(distances, 1e-6 * sizes) < limit * sizes, start - 1)
        for row in np.flatnonzero(near.any(axis=1)):
            yield start + int(row), np.flatnonzero(near[row])
