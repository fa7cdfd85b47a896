"""The rows that a convolution multiplies by its weights, at a few output positions."""

from dataclasses import dataclass

import numpy as np

from quantize_cli.numerics.tensors import Array


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    """Before each spatial axis, then after each."""


def sample_patches(x: Array, window: Window, count: int, rng: np.random.Generator) -> Array:
    """At most `count` patches of `x`, as [patches, kernel positions, channels]."""
    axes = len(window.kernel)
    kernel, strides, dilations = map(np.array, (window.kernel, window.strides, window.dilations))
    before, after = np.array(window.pads[:axes]), np.array(window.pads[axes:])
    size = np.array(x.shape[2:])
    outputs = np.maximum((size + before + after - dilations * (kernel - 1) - 1) // strides + 1, 0)
    total = len(x) * int(outputs.prod())
    chosen = np.sort(rng.choice(total, min(count, total), replace=False))
    image, *origin = np.unravel_index(chosen, (len(x), *outputs))
    offsets = np.indices(window.kernel).reshape(axes, 1, -1) * dilations[:, None, None]
    at = (np.array(origin) * strides[:, None] - before[:, None])[:, :, None] + offsets
    limit = size[:, None, None] - 1
    patches = np.moveaxis(x, 1, -1)[(image[:, None], *np.clip(at, 0, limit))]
    patches[((at < 0) | (at > limit)).any(axis=0)] = 0
    return np.asarray(patches)
