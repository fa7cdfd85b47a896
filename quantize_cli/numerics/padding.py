"""Padded tokens, which nothing reads and which must not count in a range or an error."""

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed

READ = "(read positions)"
"""An entry of a feed that no model is given: true at each token whose outputs are read."""


def real_tokens(feed: Feed) -> Array | None:
    """True at each real token, if the feed has a padding mask that hides some."""
    if READ in feed:
        return None if feed[READ].all() else feed[READ]
    for name, values in feed.items():
        if "mask" not in name.lower() or values.ndim < 2 or values.shape[2:] not in ((), (1,)):
            continue
        mask = (values == 1).reshape(values.shape[:2])
        if mask.size == 0 or np.count_nonzero(values) != np.count_nonzero(mask):
            continue
        # Only an attention mask is sure to mark the real tokens. Otherwise those come first.
        if "attention" not in name.lower():
            mask = ~mask if "pad" in name.lower() and not mask[0, 0] else mask
            mask = mask & mask[:, :1].all()
        if not mask.all() and mask.any(axis=1).all() and _is_one_run(mask):
            return np.asarray(mask)
    return None


def _is_one_run(mask: Array) -> bool:
    return bool((np.count_nonzero(mask[:, 1:] != mask[:, :-1], axis=1) <= 1).all())


def drop_padding(values: Array, real: Array | None) -> Array:
    """Keep the real rows of a [batch, tokens, width] or [batch x tokens, width] tensor."""
    if real is not None and values.ndim == 3 and values.shape[:2] == real.shape:
        return np.asarray(values[real][None])
    if real is not None and values.ndim == 2 and len(values) == real.size:
        return np.asarray(values[real.ravel()])
    return values
