"""Which inputs a linear layer misses least, and its weights for those that are left.

The order is the optimal brain surgeon's: a unit costs the error that remains once all the others
have made up for it.
"""

from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.tensors import Array

_DAMPING = 0.02, 0.3
"""Of the variances: always, and for each weight that one sampled row must fit."""
_SMALL = 128  # LAPACK is as quick on a matrix of this size.
_ROUNDS = 96  # Units go in so many lots. Two that stand in for each other may then go together.


class Moments(NamedTuple):
    mean: Array
    """Zeros for a layer that can have no bias."""
    covariance: Array
    damping: Array
    """For its diagonal. It keeps each weight near its old value, where the samples say little."""


def moments_of(rows: Array, centre: bool) -> Moments:
    mean = rows.mean(axis=0) * centre
    centred = rows - mean
    covariance = centred.T @ centred / len(rows)
    variances, share = np.diagonal(covariance), _DAMPING[0] + _DAMPING[1] * len(mean) / len(rows)
    return Moments(mean, covariance, share * (variances + variances.mean()) / 2 + 1e-20)


def removal_order(seen: Moments, weights: Array, units: Array) -> tuple[Array, Array]:
    """The units from the first to go, and the squared error without none, one, two... of them.

    `units` gives that of each row of `weights`, and all have equally many rows.
    """
    count, by_unit = int(units.max()) + 1, np.argsort(units, kind="stable")
    damped = (seen.covariance + np.diag(seen.damping))[np.ix_(by_unit, by_unit)]
    spread = np.sqrt(np.diagonal(damped))  # Divided by this, the updates stay exact in float32.
    whiten = _whitening(damped / spread / spread[:, None])
    inverse = whiten.T @ whiten
    weights, rows = weights[by_unit] * spread[:, None], np.arange(len(units)).reshape(count, -1)
    blocks = inverse[rows[:, :, None], rows[:, None]]
    # Only the rows of the inverse that are read get the updates of all earlier lots.
    updates, left = np.empty_like(inverse), np.ones(count, bool)
    order, errors, size = list[int](), [0.0], rows.shape[1]
    while left.any():
        own = weights.reshape(count, size, -1)
        costs = np.full(count, np.inf)
        costs[left] = (np.linalg.inv(blocks[left]) * (own @ own.swapaxes(1, 2))[left]).sum((1, 2))
        lot = np.argsort(costs, kind="stable")[: min(-(-count // _ROUNDS), left.sum())]
        gone, earlier = rows[lot].ravel(), updates[: len(order) * size]
        current = inverse[gone] - earlier[:, gone].T @ earlier
        # Rounding must not take an eigenvalue under the least that such an inverse can have.
        values, vectors = np.linalg.eigh(current[:, gone])
        whiten = (vectors / np.sqrt(values.clip(1 / len(units)))).T
        update, lost = whiten @ current, whiten @ weights[gone]
        updates[len(earlier) : len(earlier) + len(gone)] = update
        weights -= update.T @ lost
        parts = update.T.reshape(count, size, -1)
        blocks -= parts @ parts.swapaxes(1, 2)
        left[lot] = False
        order += lot.tolist()
        shares = np.abs(costs[lot]) + 1e-30
        errors += (np.square(lost).sum() * shares / shares.sum()).tolist()
    return np.array(order), np.cumsum(errors)


def weakest_first(seen: Moments, weights: Array, units: Array) -> tuple[Array, Array]:
    """The same by the size of each unit's part, which is far quicker and overrates the error."""
    costs = np.bincount(units, np.diagonal(seen.covariance) * np.square(weights).sum(axis=1))
    order = np.argsort(costs, kind="stable")
    return order, np.cumsum([0, *costs[order]])


def without_inputs(seen: Moments, weights: Array, kept: Array) -> tuple[Array, Array]:
    """Weights that are 0 but for the `kept` rows, and a change of bias, by ridge regression."""
    own, found = seen.covariance[kept], np.zeros_like(weights)
    whiten = _whitening(own[:, kept] + np.diag(seen.damping[kept]))
    found[kept] = weights[kept] + whiten.T @ (whiten @ (own[:, ~kept] @ weights[~kept]))
    return found, seen.mean @ (weights - found)


def _whitening(matrix: Array) -> Array:
    """The inverse of its Cholesky factor, by halves. numpy's own widens to float64, and is slow."""
    if (half := len(matrix) // 2) < _SMALL:
        return np.asarray(np.linalg.inv(np.linalg.cholesky(matrix)))
    first = _whitening(matrix[:half, :half])
    side = matrix[half:, :half] @ first.T
    second = _whitening(matrix[half:, half:] - side @ side.T)
    return np.block([[first, np.zeros_like(side.T)], [-second @ (side @ first), second]])
