"""Samples for a model with two towers: a picture each, and its share of the texts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantize_cli.data.preprocess.token_inputs import role_of
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.sample_ids import hash_text
from quantize_cli.data.shaping.conform import fixed_size
from quantize_cli.numerics.tensors import Feed, TensorSpec
from quantize_cli.support.lazy import Lazy

_MOST_TEXTS = 4  # With one picture. They then take about as long as it does.
_FEW = 4  # With this many pictures for each, the texts are classes, and the same in use.


def tower_inputs(inputs: Sequence[TensorSpec]) -> tuple[tuple[TensorSpec, ...], ...]:
    """Those of the pictures, and those of the texts."""
    texts = tuple(spec for spec in inputs if role_of(spec) and "pixel" not in spec.name)
    return tuple(spec for spec in inputs if spec not in texts), texts


def paired(
    pictures: Sequence[Sample], texts: Sequence[Sample], context: Context
) -> Sequence[Sample]:
    """In step, so that captions which come in the pictures' order stay with them."""
    are_shared = len(texts) < len(pictures) < _FEW * len(texts)
    most = _MOST_TEXTS if takes_several(context) else 1

    def sample(index: int) -> Sample:
        start, end = (place * len(texts) // len(pictures) for place in (index, index + 1))
        joined = with_texts(pictures[index], texts[start : max(end, start + 1)][:most])
        return replace(joined, origin=texts[start].where if are_shared else None)

    return Lazy(len(pictures), sample)


def takes_several(context: Context) -> bool:
    """Whether texts of any lengths can share a batch."""
    specs = [spec for spec in context.inputs if role_of(spec)]
    is_free = all(len(x.shape or ()) != 1 and not fixed_size(x, 0) for x in specs)
    return is_free and (context.options.pad_to != 0 or "mask" in map(role_of, specs))


def with_texts(picture: Sample, texts: Sequence[Sample]) -> Sample:
    def read() -> Feed:
        feeds = [text.read() for text in texts]
        if len(feeds) == 1:
            return picture.read() | feeds[0]
        longest = max(x.shape[1] for feed in feeds for x in feed.values())
        return picture.read() | {
            name: np.vstack(
                [np.pad(x[name], ((0, 0), (0, longest - x[name].shape[1]))) for x in feeds]
            )
            for name in feeds[0]
        }

    def digest() -> str:
        return hash_text(*(part.identity() for part in (picture, *texts)))

    return replace(picture, read=read, digest=digest, texts=tuple(x.texts[0] for x in texts))
