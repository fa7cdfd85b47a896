"""Weights that undo, as far as a linear layer can, the error already in its input."""

import numpy as np

from quantize_cli.numerics.tensors import Array

_RIDGE = 0.05  # More stays nearer the old weights; less fits the sampled rows' noise.


def refitted(matrix: Array, exact: Array, seen: Array, centre: bool) -> tuple[Array, Array]:
    """New weights W', and a change of bias b, so that seen @ W' + b is near exact @ W."""
    exact_mean, seen_mean = (x.mean(axis=1, keepdims=True) * centre for x in (exact, seen))
    inputs = seen - seen_mean
    missing = (exact - exact_mean - inputs) @ matrix
    covariance = inputs.swapaxes(1, 2) @ inputs
    diagonal = np.einsum("gii->gi", covariance)
    count, depth = inputs.shape[1:]
    diagonal += _RIDGE * (1 + 20 * depth / count) * diagonal.mean(axis=1, keepdims=True) + 1e-20
    weights = matrix + np.linalg.solve(covariance, inputs.swapaxes(1, 2) @ missing)
    return weights, (exact_mean @ matrix - seen_mean @ weights).ravel()
