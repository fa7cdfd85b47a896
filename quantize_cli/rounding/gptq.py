"""GPTQ, or error-feedback rounding: each row of weights makes up for the rows before it.

With the inputs' covariance factored as U D U^T (U unit upper triangular), rounding
w[k] + sum over j < k of U[j, k] * (w[j] - rounded w[j]) leaves the least error at the output.
The covariance is cut into diagonal blocks, which are rounded side by side.
"""

from collections.abc import Callable

import numpy as np

from quantize_cli.numerics.tensors import Array
from quantize_cli.numerics.weights import PAIR_LIMIT, WeightGrid, column_chunks, round_nearest

_BLOCK = 1152  # Larger blocks pass on more error, at the cube of the time.
_MOST_COVARIANCES = 1 << 23  # 32 MB for one layer; above it the blocks shrink.
_PANEL = 32  # Rows updated by one matrix product. It changes only the time.


def round_with_feedback(matrix: Array, grid: WeightGrid, rows: Array, positions: int = 1) -> Array:
    """Codes for `matrix`, given its inputs `rows` as [groups, count, reduction]."""
    groups, depth, _ = matrix.shape
    largest = 2 * _BLOCK if grid.block else _BLOCK  # With 4 bits, every gain is worth its time.
    most = min(largest, max(_PANEL, _MOST_COVARIANCES // (groups * depth)))
    blocks = -(-depth // most)
    if blocks > 1 and positions > 1 and depth // positions % 2:
        return round_nearest(matrix, grid)  # The two pairings overlap, and leave no place to cut.
    order = _row_order(rows, positions)
    size = depth if blocks == 1 else 2 * -(-depth // (2 * blocks))
    # Repeats of the last row fill the last block. They have no input, so they pass on no error.
    padded = np.pad(order, (0, blocks * size - depth), mode="edge")
    inputs = np.take(rows, padded, axis=2)
    inputs[:, :, depth:] = 0
    carry = _carry_factors(inputs.reshape(groups, -1, blocks, size).transpose(0, 2, 3, 1))
    pairs = np.zeros(size, bool) if grid.pairs is None else grid.pairs[padded[:size]]

    codes = np.empty(matrix.shape, grid.code_type)
    for columns in column_chunks(matrix):
        weights = matrix[:, :, columns][:, padded]
        shape = (groups, blocks, size, weights.shape[2])
        scale, low, high = (
            x.reshape(shape) if grid.block else np.broadcast_to(x[:, None], shape)
            for x in grid.rows(padded, columns)
        )
        rounded = _round_blocks(weights.reshape(shape), carry, scale, low, high, pairs, grid.snap)
        codes[:, order, columns] = rounded.reshape(weights.shape)[:, :depth]
    return codes


def _row_order(rows: Array, positions: int) -> Array:
    """Strongest channels first, each with all its kernel positions, and summed pairs together."""
    depth = rows.shape[2]
    channels = depth // positions
    if channels % 2:
        return np.arange(depth)
    power = np.einsum("grk,grk->k", rows, rows).reshape(positions, -1, 2).sum(axis=(0, 2))
    index = np.arange(depth).reshape(positions, -1, 2)
    return index[:, np.argsort(-power, kind="stable")].transpose(1, 0, 2).ravel()


def _carry_factors(inputs: Array) -> Array:
    """U^T for each block of `inputs`, which is [groups, blocks, size, count]."""
    size, count = inputs.shape[2:]
    covariance = inputs @ inputs.swapaxes(2, 3)
    diagonal = np.einsum("gbii->gbi", covariance)
    # The fewer the rows, the more of the covariance is chance.
    diagonal *= 1.002 + 0.3 * size / count
    diagonal += 0.002 * diagonal.mean(axis=2, keepdims=True) + 1e-20
    upper = _cholesky(covariance[:, :, ::-1, ::-1])[:, :, ::-1, ::-1]
    unit = upper / np.einsum("gbii->gbi", upper)[:, :, None, :]
    return np.ascontiguousarray(unit.swapaxes(2, 3))


def _cholesky(matrix: Array) -> Array:
    """By panels, so that most of the work is float32 products. numpy's own is all in float64."""
    lower = np.zeros(matrix.shape, matrix.dtype)
    for start in range(0, matrix.shape[-1], 2 * _PANEL):
        panel, done = slice(start, start + 2 * _PANEL), lower[..., start:, :start]
        width = lower[..., panel].shape[-1]
        rest = matrix[..., start:, panel] - done @ done[..., :width, :].swapaxes(-1, -2)
        corner = np.linalg.cholesky(rest[..., :width, :])
        if start + width < matrix.shape[-1]:
            lower[..., start:, panel] = rest @ np.linalg.inv(corner).swapaxes(-1, -2)
        lower[..., panel, panel] = corner
    return lower


def _round_blocks(
    weights: Array,
    carry: Array,
    scale: Array,
    low: Array,
    high: Array,
    pairs: Array,
    snap: Callable[[Array], Array],
) -> Array:
    codes, errors = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, len(pairs), _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = weights[:, :, panel] + carry[:, :, panel, :start] @ errors[:, :, :start]
        for k in range(start, start + wanted.shape[2]):
            code = (carry[:, :, k : k + 1, start:k] @ errors[:, :, start:k])[:, :, 0]
            code += wanted[:, :, k - start]
            code /= scale[:, :, k]
            snap(code)
            if pairs[k]:
                np.minimum(code, PAIR_LIMIT - codes[:, :, k - 1], out=code)
                np.maximum(code, -PAIR_LIMIT - codes[:, :, k - 1], out=code)
            np.minimum(code, high[:, :, k], out=code)
            np.maximum(code, low[:, :, k], out=codes[:, :, k])
            np.subtract(weights[:, :, k], codes[:, :, k] * scale[:, :, k], out=errors[:, :, k])
    return codes
