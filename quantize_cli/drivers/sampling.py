"""A language model writes on from many openings at once, at random but repeatably."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantize_cli.drivers.decoder import Decoding
from quantize_cli.numerics.tensors import Array
from quantize_cli.runtime.session import RunError

_CANDIDATES = 64  # The likeliest tokens. A small model loses its thread after a rarer one.
_CACHE_BYTES = 400e6  # A call holds the cache twice.
_MOST_ROWS = 32  # More are no faster for each token.


def rows_at_once(start: Decoding, token: int, length: int) -> int:
    """How many texts of this length can be written side by side."""
    try:
        state, _ = start.after_rows(np.full((2, 1), token))
    except RunError:  # The export has a fixed batch.
        return 1
    for_a_text = length * sum(x.nbytes / 2 / max(x.shape[-2], 1) for x in state.cache.values())
    return int(np.clip(_CACHE_BYTES // (for_a_text + 1), 1, _MOST_ROWS))


def continued(
    start: Decoding,
    openings: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    length: int,
    banned: Sequence[int],
) -> Array:
    """As [texts, length]. All rows keep step, so none is padded, which fused attention needs."""
    rngs = [np.random.default_rng(seed) for seed in seeds]
    shortest = min(*map(len, openings), length - 1)
    state, logits = start.after_rows(np.array([x[:shortest] for x in openings]))
    while True:
        drawn = zip(openings, _drawn(logits[:, -1], rngs, banned), strict=True)
        column = np.array([[x[state.length] if state.length < len(x) else y] for x, y in drawn])
        if state.length + 1 == length:
            return np.hstack([state.ids, column])
        state, logits = state.after_rows(column)


def _drawn(
    logits: Array, rngs: Sequence[np.random.Generator], banned: Sequence[int]
) -> Iterator[int]:
    for row, rng in zip(logits.astype(np.float32), rngs, strict=True):
        row[[token for token in banned if token < len(row)]] = -np.inf
        likely = np.sort(np.argpartition(row, -min(_CANDIDATES, len(row)))[-_CANDIDATES:])
        yield int(likely[np.argmax(row[likely] + rng.gumbel(size=len(likely)))])
