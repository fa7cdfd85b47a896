"""Per-token scales: each row is divided by its own size before a static quantization."""

from dataclasses import dataclass

import numpy as np

from quantize_cli.numerics.affine import Grid, fake_quantize
from quantize_cli.numerics.tensors import Array


@dataclass(frozen=True)
class TokenScale:
    """A row's size is its largest value (or magnitude), but at least `floor`.

    Divided by it, the row lies between `low` and 1.
    """

    magnitude: bool = True
    floor: float = 1e-12
    low: float = -1.0

    def sizes(self, rows: Array) -> Array:
        peaks = (np.abs(rows) if self.magnitude else rows).max(axis=-1, keepdims=True)
        return np.asarray(np.maximum(peaks, np.float32(self.floor)))

    def steps(self, rows: Array, grid: Grid) -> Array:
        return self.sizes(rows) * grid.fit(self.low, 1)[0]

    def fake_quantize(self, rows: Array, grid: Grid) -> Array:
        sizes = self.sizes(rows)
        return np.asarray(fake_quantize(rows / sizes, *grid.fit(self.low, 1), grid) * sizes)


def fit_token_scale(rows: Array, minimum: float, grid: Grid) -> TokenScale:
    """The form with the finest steps. After GELU, whose minimum is small, that is one-sided."""
    depth = max(-minimum, 1e-12)
    one_sided = [TokenScale(False, depth * n, -1 / n) for n in (2, 4, 8, 16, 256)]
    power = np.einsum("...k,...k->...", rows, rows)[..., None] + 1e-20

    def noise(form: TokenScale) -> float:
        return float(np.mean(np.square(form.steps(rows, grid)) / power))

    return min([TokenScale(), *one_sided], key=noise)
