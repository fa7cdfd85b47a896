"""A Hadamard rotation of each run of channels, which spreads one large value over the whole run.

With R orthogonal, x @ W is (x @ R) @ (R^T @ W). After a GELU no weight can take R in, so it is
computed, in runs short enough to cost little.
"""

import math

import numpy as np
import onnx_ir as ir

from quantize_cli.numerics.tensors import Array

RUN = 32  # Twice as many gain about 1 dB, for twice the time.
_ROWS_AT_ONCE = 256
_SIGNS = 0x4CD215D8  # Any irregular ones keep the channels' common mean out of one column.


def _hadamard() -> Array:
    places = np.arange(RUN)
    flips = np.bitwise_count(places[:, None] & places) + (_SIGNS >> places[:, None])
    return np.asarray((1 - 2 * (flips % 2)) / np.sqrt(RUN), np.float32)


ROTATION = _hadamard()


def rotated_rows(rows: Array) -> Array:
    return np.asarray((rows.reshape(-1, RUN) @ ROTATION).reshape(rows.shape))


def rotated_weights(matrix: Array) -> Array:
    return np.asarray(
        (ROTATION.T @ matrix.reshape(-1, RUN, matrix.shape[-1])).reshape(matrix.shape)
    )


def is_rotation(tensor: ir.TensorProtocol | None) -> bool:
    """In float16 too. It is no weight of the model's."""
    if tensor is None or tensor.shape != ROTATION.shape or not tensor.dtype.is_floating_point():
        return False
    return np.allclose(tensor.numpy(), ROTATION, rtol=1e-3)


def spread_out(values: Array, axis: int = -1) -> Array:
    """A rotation of a whole axis, of any width, which leaves no channel louder than another.

    It is random signs and then a Kronecker product of two Hartley transforms, which is cheap.
    """
    width = values.shape[axis]
    outer = max(size for size in range(1, math.isqrt(width) + 1) if width % size == 0)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)
    first, second = _hartley(outer), _hartley(width // outer)
    rows = np.moveaxis(values, axis, -1)
    flat, turned = rows.reshape(-1, width), np.empty((values.size // width, width), np.float32)
    for start in range(0, len(flat), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        within = np.multiply(flat[some], signs, order="C").reshape(-1, len(second)) @ second
        np.matmul(
            first,
            within.reshape(-1, outer, len(second)),
            out=turned[some].reshape(-1, outer, len(second)),
        )
    return np.moveaxis(turned.reshape(rows.shape), -1, axis)


def _hartley(size: int) -> Array:
    angles = 2 * np.pi * np.outer(range(size), range(size)) / size
    return np.asarray((np.cos(angles) + np.sin(angles)) / np.sqrt(size), np.float32)
