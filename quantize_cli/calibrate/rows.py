"""A bounded sample of the rows that each layer multiplies by its weights, kept on disk."""

import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from quantize_cli.numerics.patches import Window, sample_patches
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.plan.draft import Rescalings
from quantize_cli.plan.layers import Layer
from quantize_cli.support.scratch import ScratchFile

_LEAST_ROWS = 256  # Fewer leave too few to hold back and judge by.
_ROWS_FOR_EACH_INPUT = 8  # More steady a covariance, and cost time.
_MOST_VALUES = 1 << 24  # 64 MB for one layer, on disk and then in memory.


class _Input(NamedTuple):
    """Layers that read one tensor in one way share their rows."""

    tensor: str
    window: Window | None
    channels: int
    rows: int


class RowSample:
    def __init__(
        self, layers: Iterable[Layer], most: int, samples: Sequence[int], values: int = _MOST_VALUES
    ) -> None:
        """Only the calls at these places give rows."""
        self._places = {index: place for place, index in enumerate(samples)}
        self._sources = {x.name: _source(x, most, values) for x in layers if x.is_product}
        self._files = {source: ScratchFile(".rows") for source in self._sources.values()}
        self._undone: Rescalings = {}

    def undoing(self, rescalings: Rescalings) -> Self:
        """The same rows, as the layers read them before these rescalings."""
        other = copy.copy(self)
        other._undone = rescalings
        return other

    @property
    def tensors(self) -> list[str]:
        return [source.tensor for source in self._files]

    def pick(self, index: int, taps: Feed) -> dict[_Input, Array]:
        """One sample's share of the rows. The positions depend on its index and shapes alone."""
        rng = np.random.default_rng(index)
        picked, place, calls = {}, self._places.get(index, 0), len(self._places)
        for source in self._files if index in self._places else ():
            x = taps.get(source.tensor)
            count = -(-source.rows * (place + 1) // calls) + (-source.rows * place // calls)
            if x is None or x.size == 0 or count == 0:
                continue
            if source.window is None:
                x = x.reshape(-1, source.channels)
                picked[source] = x[np.sort(rng.permutation(len(x))[:count])]
            elif x.ndim == len(source.window.kernel) + 2 and x.shape[1] == source.channels:
                picked[source] = sample_patches(x, source.window, count, rng)
        return picked

    def add(self, picked: dict[_Input, Array]) -> None:
        for source, rows in picked.items():
            with self._files[source].appending() as file:
                file.write(np.ascontiguousarray(rows).data)

    def count(self, layer: Layer) -> int:
        if (source := self._sources.get(layer.name)) is None:
            return 0
        path, width = self._files[source].path, layer.weight.positions * source.channels
        return path.stat().st_size // (4 * width) if path.exists() else 0

    def of(self, layer: Layer) -> Array | None:
        """[groups, rows, reduction] in the order of the samples; None if there are too few."""
        source = self._sources.get(layer.name)
        if source is None or not self._files[source].path.exists():
            return None
        weight = layer.weight
        rows = np.fromfile(self._files[source].path, np.float32)
        rows = rows.reshape(-1, weight.positions * source.channels)
        with np.errstate(over="ignore", invalid="ignore"):
            usable = np.einsum("rk,rk->r", rows, rows) < 1e24
        rows = rows if usable.all() else rows[usable]
        if len(rows) < 8:
            return None
        scale, shift = self._undone.get(layer.name, (None, None))
        if scale is not None:
            rows *= np.tile(scale, weight.positions)
        if shift is not None:
            rows += np.tile(shift, weight.positions)
        split = rows.reshape(len(rows), weight.positions, weight.groups, -1)
        return split.transpose(2, 0, 1, 3).reshape(weight.groups, len(rows), -1)


def _source(layer: Layer, most: int, values: int) -> _Input:
    width = layer.weight.inputs * layer.weight.positions
    wanted = min(most, _ROWS_FOR_EACH_INPUT * width // layer.weight.groups, values // width)
    return _Input(layer.input, layer.window, layer.weight.inputs, max(wanted, _LEAST_ROWS))
