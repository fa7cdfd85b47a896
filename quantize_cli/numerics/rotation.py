"""A Hadamard rotation of each run of channels, which spreads one large value over the whole run.

With R orthogonal, x @ W is (x @ R) @ (R^T @ W). After a GELU no weight can take R in, so it is
computed, in runs short enough to cost little.
"""

import numpy as np
import onnx_ir as ir

from quantize_cli.numerics.tensors import Array

RUN = 32  # Twice as many gain about 1 dB, for twice the time.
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
