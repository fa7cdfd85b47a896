"""A model's answers on many samples, kept on disk once they grow large."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.store import stash
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.support.lazy import Lazy

_MEMORY_BYTES = 32 << 20  # Beyond this, reading from disk is the price of flat memory.


def kept(answers: Iterable[Feed], memory_bytes: int | None = None) -> Sequence[Feed]:
    samples: list[dict[str, Array | ir.TensorProtocol]] = []
    held = 0
    for answer in answers:
        held += sum(values.nbytes for values in answer.values())
        spill = held > (_MEMORY_BYTES if memory_bytes is None else memory_bytes)
        samples.append(
            {k: stash(y) if spill and y.dtype.kind in "fiub" else y for k, y in answer.items()}
        )
    return Lazy(len(samples), lambda i: {name: np.asarray(y) for name, y in samples[i].items()})


def as_arrays(outputs: Feed) -> Feed:
    return {name: _as_array(values) for name, values in outputs.items()}


def _as_array(values: Any) -> Array:
    """Sequence, map and optional outputs, flattened so that they can be compared too."""
    if isinstance(values, dict):
        return np.array(list(values.values()))
    if isinstance(values, list):
        parts = [_as_array(part) for part in values]
        if len({part.shape for part in parts}) > 1:
            return np.concatenate([part.ravel() for part in parts])
        return np.array(parts)
    return np.zeros(0, np.float32) if values is None else np.asarray(values)
