"""Tokens that attention does not see, but whose outputs are read, as in a ColBERT query."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantize_cli.data.preprocess.embedder import embedder_of
from quantize_cli.data.preprocess.token_inputs import token_roles
from quantize_cli.data.sample import Context, Sample
from quantize_cli.numerics.padding import READ
from quantize_cli.numerics.tensors import Feed
from quantize_cli.support.lazy import Lazy


def with_read_positions(samples: Sequence[Sample], context: Context) -> Sequence[Sample]:
    """A masked position is padding only if it holds a token that the model pads with."""
    names = {role: name for name, role in token_roles(context.inputs).items()}
    by_token = any(x.shape is None or len(x.shape) == 3 for x in context.outputs)
    if not (by_token and names.keys() >= {"ids", "mask"}):
        return samples
    config = context.config("config.json")
    if config.get("pad_token_id") is None and not embedder_of(context).by_token:
        return samples
    pads = np.hstack([0, *(config.get(f"{kind}_token_id") or 0 for kind in ("pad", "eos"))])

    def marked(feed: Feed) -> Feed:
        ids, seen = feed[names["ids"]], feed[names["mask"]] != 0
        if ids.shape != seen.shape or ids.ndim != 2:
            return feed
        read = seen | ~np.isin(ids, pads)
        return feed if np.array_equal(read, seen) else feed | {READ: read}

    def sample(index: int) -> Sample:
        own = samples[index]
        return replace(own, read=lambda: marked(own.read()))

    return Lazy(len(samples), sample)
