"""The types in which arrays pass between the parts of the tool."""

import hashlib
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Feed: TypeAlias = dict[str, Array]
"""Arrays by name, batch axis included: a model's inputs, or its outputs."""


@dataclass(frozen=True)
class TensorSpec:
    """A model input or output. A dimension is a size, a symbol, or None when unnamed."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None


def hash_feed(feed: Feed) -> str:
    digest = hashlib.sha256()
    for name, values in sorted(feed.items()):
        plain = values.astype(str) if values.dtype == object else values
        digest.update(repr((name, plain.dtype.str, plain.shape)).encode())
        digest.update(np.ascontiguousarray(plain).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
