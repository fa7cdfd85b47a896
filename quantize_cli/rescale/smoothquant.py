"""SmoothQuant, with a shift: x becomes (x - shift) / scale, and W becomes scale * W.

Channel j's scale is max|x_j|^a / max|w_j|^(1 - a): the strength `a` moves difficulty from the
activations to the weights. Dense layers get two more rules, in `_Rules`. A cheap noise model ranks
the candidates, and the winner is kept only if really quantizing the sampled rows confirms it.
Candidates are fitted to half of the samples and must hold the extremes of all, so that evening out
mere chance wins nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from quantize_cli.numerics.affine import Grid, fake_quantize
from quantize_cli.numerics.rotation import rotated_rows, rotated_weights
from quantize_cli.numerics.tensors import Array
from quantize_cli.numerics.tokens import TokenScale, fit_token_scale
from quantize_cli.numerics.weights import WeightFormat, dequantize, fit_grid, round_nearest

_LEAST_GAIN = 1.03  # Each added part must cut the error by more than chance does.
_SILENT = 0.5  # Less lets quiet channels grow further, and clip when they wake.
_LEVELS, _SPREAD_STRENGTHS = (0.9, 1.4), (0.5, 0.75)  # More find little, and cost time.
_ROWS_FOR_A_CLOSE_FIT = 128  # The extremes and the mean of fewer are chance.
_ROWS_TO_FILL_A_CHANNEL = 2
"""After n rows, a new one passes a channel's extremes 2 times in n. If every channel fills the
range, fewer rows than this for each would clip more than one channel of every new row."""
_WEIGHT_ERROR_LEFT = 0.4
"""About what error-feedback rounding leaves of the weights' error."""


def rows_to_fit(channels: int) -> int:
    """The fewest from which each channel's own extremes can be trusted."""
    return max(_ROWS_FOR_A_CLOSE_FIT, _ROWS_TO_FILL_A_CHANNEL * channels)


class Extremes(NamedTuple):
    """Of each channel, in each half of the samples: [2, channels]."""

    low: Array
    high: Array
    rows: int
    """How many values of each channel were seen, in both halves."""

    def among(self, places: Array, channels: int) -> "Extremes":
        """Put at these places of so many channels. The others hold only zeros."""
        low, high = (_scattered(x, places, channels) for x in (-self.low, self.high))
        return Extremes(-low, high, self.rows)


class Rescaling(NamedTuple):
    scale: Array | None = None
    shift: Array | None = None
    per_token: bool = False
    errors: Mapping[str, float] = {}
    """A reader's relative error in each integer precision, where it has a choice."""
    is_needless_if_rotated: bool = False

    def of(self, places: Array) -> "Rescaling":
        """For these channels. A group with a shift has no others."""
        return self if self.scale is None else self._replace(scale=self.scale[places])

    def extremes(self, before: Extremes) -> tuple[float, float]:
        shift = 0 if self.shift is None else self.shift
        scale = 1 if self.scale is None else self.scale
        low, high = ((ends - shift) / scale for ends in (before.low, before.high))
        return float(low.min()), float(high.max())


@dataclass(frozen=True)
class Prices:
    """The relative error that each part must remove to be worth its time; None if it cannot be."""

    scale: float
    shift: float | None
    per_token: float | None

    def total(self, error: float, rescaling: Rescaling) -> float:
        used = (rescaling.scale is not None, rescaling.shift is not None, rescaling.per_token)
        prices = (self.scale, self.shift, self.per_token)
        spent = sum(price or 0 for price, on in zip(prices, used, strict=True) if on)
        return float(error * _LEAST_GAIN ** sum(used) + spent)


@dataclass(frozen=True)
class Consumer:
    """A layer that reads the tensor: some of its input rows and some of its output channels."""

    rows: Array
    matrix: Array
    positions: int
    form: WeightFormat
    extremes: Extremes
    """Of all the group's channels."""
    places: Array
    """Those of them that it reads."""
    by_row: bool
    """Whether each row's relative error counts, as it does for tokens, or the pooled error."""
    tied: bool = False
    """Whether an embedding table is to be read back from the same integers."""
    takes_bias: bool = False

    @property
    def corrects_mean(self) -> bool:
        """Whether a bias will take up the error that the rounded weights make on the mean row."""
        return self.takes_bias and self.rows.shape[1] >= _ROWS_FOR_A_CLOSE_FIT

    @property
    def allows_a_close_fit(self) -> bool:
        channels = self.extremes.low.shape[1]
        reads_all = np.array_equal(self.places, np.arange(channels))
        return self.by_row and reads_all and self.extremes.rows >= rows_to_fit(channels)

    def spread(self, channels: Array) -> Array:
        """From a value for each channel to one for each row of the matrix: [groups, reduction]."""
        return np.tile(channels[self.places].reshape(len(self.matrix), -1), self.positions)

    def channel_peaks(self, in_steps: bool = False) -> Array:
        """A folded norm makes a Conv's columns uneven, and each has a step of its own."""
        sizes = np.abs(self.matrix)
        if in_steps and not self.by_row:
            sizes = sizes / (sizes.max(axis=1, keepdims=True) + 1e-30)
        peaks = sizes.max(axis=2).reshape(len(sizes), self.positions, -1).max(axis=1).reshape(1, -1)
        return np.asarray(_scattered(peaks, self.places, self.extremes.low.shape[1]).max(axis=0))

    @cached_property
    def importance(self) -> Array:
        outputs = self.rows @ self.matrix
        if self.by_row and outputs.shape[2] >= 8:
            # An offset, as logits have, would make the error look smaller than it is.
            outputs -= outputs.mean(axis=2, keepdims=True)
        power = np.square(outputs).sum(axis=(0, 2), dtype=np.float64)
        typical = np.maximum(power, np.median(power)) if self.by_row else power.mean()
        return np.asarray(np.ones(len(power)) / len(power) / (typical + 1e-30))

    def rescaled(self, rescaling: Rescaling) -> tuple[Array, Array]:
        rows, matrix = self.rows, self.matrix
        if rescaling.shift is not None:
            rows = rows - self.spread(rescaling.shift)[:, None]
        if rescaling.scale is not None:
            scale = self.spread(rescaling.scale)
            rows, matrix = rows * (1 / scale)[:, None], matrix * scale[:, :, None]
        return rows, matrix

    def estimate(
        self, rescaling: Rescaling, grid: Grid, upstream: float, tokens: bool
    ) -> tuple[float, float]:
        """The error with a static scale and with per-token scales, from step sizes alone."""
        rows, matrix = self.rescaled(rescaling)
        steps = np.square(fit_grid(matrix, self.form, self.positions).scale).sum(axis=(1, 2))
        weights = _WEIGHT_ERROR_LEFT * (steps @ self._row_power(rescaling, rows))
        gain = np.einsum("gkn,gkn->gk", matrix, matrix).ravel() @ self._live
        low, high = rescaling.extremes(self.extremes)
        static = weights + gain * (grid.fit(low, high)[0] ** 2 + upstream)
        per_token = static
        if tokens:
            token_steps = fit_token_scale(rows[0], low, grid).steps(rows[0], grid)
            per_token = weights + gain * np.square(token_steps[:, 0])
        table = 0.0
        if self.tied:
            spread = matrix.shape[1] if rescaling.scale is None else np.sum(rescaling.scale**-2.0)
            table = steps[0] * spread / np.square(self.matrix).sum()
        return (static @ self.importance + table) / 12, (per_token @ self.importance + table) / 12

    def _row_power(self, rescaling: Rescaling, rows: Array) -> Array:
        if not self.corrects_mean:
            return np.asarray(np.einsum("grk,grk->gr", rows, rows))
        scale = rescaling.of(self.places).scale
        scale = np.ones(rows.shape[2], np.float32) if scale is None else scale
        return np.asarray(self._deviations @ scale**-2)

    @cached_property
    def _deviations(self) -> Array:
        return np.asarray(np.square(self.rows - self.rows.mean(axis=1, keepdims=True)))

    @cached_property
    def _live(self) -> Array:
        """Exact zeros, such as ReLU's, are quantized without error."""
        return np.asarray(np.count_nonzero(self.rows, axis=1).ravel() / self.rows.shape[1])

    def measure(self, rescaling: Rescaling, grid: Grid, rotated: bool = False) -> float:
        rows, matrix = self.rescaled(rescaling)
        low, high = rescaling.extremes(self.extremes)
        if rotated:
            rows, matrix = rotated_rows(rows), rotated_weights(matrix)
            rounded = TokenScale().fake_quantize(rows, grid)
        elif rescaling.per_token:
            rounded = fit_token_scale(rows[0], low, grid).fake_quantize(rows, grid)
        else:
            rounded = fake_quantize(rows, *grid.fit(low, high), grid)
        weight_grid = fit_grid(matrix, self.form, self.positions)
        slip = dequantize(round_nearest(matrix, weight_grid), weight_grid) - matrix
        varying = rows - rows.mean(axis=1, keepdims=True) * self.corrects_mean
        noise = np.square((rounded - rows) @ matrix)
        noise += _WEIGHT_ERROR_LEFT * np.square(varying @ slip)
        return float(noise.sum(axis=(0, 2)) @ self.importance)


def choose_rescaling(
    readers: Sequence[Consumer],
    upstream: Sequence[Extremes],
    least_scale: Array | None,
    prices: Prices,
    strengths: Sequence[float],
    grid: Grid,
) -> Rescaling:
    """`upstream` are other quantized tensors that the same scales would change."""
    tokens = prices.per_token is not None
    channels = _Rules(readers, upstream, least_scale)
    scored: list[tuple[float, Rescaling, _Rule]] = []
    for rule in channels.rules(strengths, prices.shift is not None, tokens):
        static = rule(1)
        steps = [grid.fit(*static.extremes(extremes))[0] ** 2 for extremes in upstream]
        inherited = 2 * float(np.mean(steps)) if steps else 0.0
        errors = np.sum([r.estimate(static, grid, inherited, tokens) for r in readers], axis=0)
        forms = [static, static._replace(per_token=True)][: 1 + tokens]
        scored += [
            (prices.total(e, form), form, rule) for e, form in zip(errors, forms, strict=False)
        ]
    plain = scored[0][1]
    _, best, rule = min(scored, key=lambda entry: entry[0])
    if best is plain:
        return plain
    before, after = (sum(reader.measure(r, grid) for reader in readers) for r in (plain, best))
    scale, shift, *_ = rule(2)
    return best._replace(scale=scale, shift=shift) if after < before else plain


_Rule: TypeAlias = Callable[[int], Rescaling]
"""Fits a rescaling to one half of the samples, or to both."""


class _Rules:
    """What is known of a group's channels, and the rules that make a rescaling of it."""

    def __init__(
        self, readers: Sequence[Consumer], upstream: Sequence[Extremes], least: Array | None
    ) -> None:
        self._readers, self._least = readers, 0 if least is None else least
        self._tensors = [*(reader.extremes for reader in readers), *upstream]
        self._weights, self._codes = (
            np.max([_normalised(x.channel_peaks(in_steps)) for x in readers], axis=0)
            for in_steps in (False, True)
        )

    def rules(self, strengths: Sequence[float], shifts: bool, tokens: bool) -> Iterator[_Rule]:
        """The first changes nothing."""
        median = np.median(self._readers[0].rows[0], axis=0) if shifts else None
        for shift in [None, median][: 1 + shifts]:
            yield partial(self._unscaled, shift)
            yield from (partial(self._by_strength, shift, strength) for strength in strengths)
        if not any(reader.by_row for reader in self._readers):
            yield partial(self._by_strength, None, 1)  # Depthwise weights lose nothing by it.
        if all(reader.allows_a_close_fit for reader in self._readers):
            # Without a bias, a shift costs a node, and an offset adds to the weights' error.
            for centred in {False, shifts and all(x.corrects_mean for x in self._readers)}:
                yield from (partial(self._filled, centred, level) for level in _LEVELS)
            yield from (partial(self._by_spread, median, x) for x in _SPREAD_STRENGTHS if tokens)

    def _unscaled(self, shift: Array | None, halves: int) -> Rescaling:
        return Rescaling(None, shift)

    def _by_strength(self, shift: Array | None, strength: float, halves: int) -> Rescaling:
        peaks = self._awake(self._peaks(shift, halves))
        return self._scaled(peaks**strength / self._codes ** (1 - strength), shift)

    def _filled(self, centred: bool, level: float, halves: int) -> Rescaling:
        """Each channel fills the range, unless its weights would then lose more than it gains."""
        low, high, _ = self._tensors[0]
        middle = (low[:halves].min(axis=0) + high[:halves].max(axis=0)) / 2 if centred else None
        peaks = self._awake(self._peaks(middle, halves))
        for_weights = np.sqrt(self._spreads / self._norms)
        for_weights *= level * np.median(peaks / for_weights)
        return self._scaled(np.maximum(peaks, for_weights), middle)

    def _by_spread(self, shift: Array | None, strength: float, halves: int) -> Rescaling:
        """With a scale for each token, a channel's usual size counts, and not its rare peaks."""
        return self._scaled(self._spreads**strength / self._norms ** (1 - strength), shift)

    def _scaled(self, scale: Array, shift: Array | None) -> Rescaling:
        return Rescaling(np.maximum(_normalised(scale), self._least).astype(np.float32), shift)

    def _peaks(self, shift: Array | None, halves: int) -> Array:
        centre = 0 if shift is None else shift
        reaches = (np.maximum(t.high - centre, centre - t.low)[:halves] for t in self._tensors)
        peaks = np.array([reach.max(axis=0) for reach in reaches])
        # Each tensor has a range of its own, and reaches as high as any that holds its channels.
        heights = (peaks.max(axis=0) * (peaks > 0)).max(axis=1) / (peaks.max(axis=1) + 1e-30)
        return _normalised((peaks * heights[:, None]).max(axis=0))

    def _awake(self, sizes: Array) -> Array:
        """A channel that was nearly silent in these samples may not be so in others."""
        usual = np.median(sizes * self._weights)
        least = np.minimum(_SILENT * usual / self._weights, np.median(sizes))
        return np.asarray(np.maximum(sizes, least))

    @cached_property
    def _spreads(self) -> Array:
        return self._awake(_normalised(self._readers[0].rows[0].std(axis=0)))

    @cached_property
    def _norms(self) -> Array:
        powers = (np.square(x.matrix[0]).sum(axis=1) * x.importance.sum() for x in self._readers)
        return _normalised(np.sqrt(sum(powers)))


def _scattered(values: Array, places: Array, channels: int) -> Array:
    """The largest of the columns that go to each place."""
    found = np.zeros((len(values), channels), values.dtype)
    found[:, places] = values
    np.maximum.at(found.T, places, values.T)
    return found


def _normalised(values: Array) -> Array:
    return np.asarray(np.maximum(values / (values.max() + 1e-30), 1e-5))
