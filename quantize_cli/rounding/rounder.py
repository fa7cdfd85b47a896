"""Each layer's integer weights and corrected bias, worked out once for each precision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.calibrate.rows import RowSample
from quantize_cli.graph.store import stash
from quantize_cli.numerics.affine import FLOATS, fake_quantize
from quantize_cli.numerics.packing import packed_blocks, packed_rows
from quantize_cli.numerics.rotation import rotated_rows, rotated_weights
from quantize_cli.numerics.tensors import Array
from quantize_cli.numerics.tokens import TokenScale, fit_token_scale
from quantize_cli.numerics.weights import WeightFormat, WeightGrid, fit_grid
from quantize_cli.plan.choose import weight_format
from quantize_cli.plan.layers import Layer, Weight
from quantize_cli.plan.precisions import PrecisionSpec
from quantize_cli.plan.tied_weights import table_mirrors, tie_tables
from quantize_cli.plan.types import Choices, RoundedLayer, RoundedWeight
from quantize_cli.rounding.bias_correction import Rounding, round_blind, round_for_rows
from quantize_cli.rounding.gptq import round_with_feedback
from quantize_cli.rounding.peaky_rows import second_part
from quantize_cli.support.checkpoint import Checkpoint
from quantize_cli.support.lazy import Memo
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track

_BIAS_LIMIT = 2**30
"""Half of int32, which leaves the other half for the products."""


@dataclass
class Rounder:
    layers: Mapping[str, Layer]
    threads: int
    rows: RowSample | None
    first_ranges: Ranges
    """Layers are rounded for these, so that no result depends on what a search tried before it."""
    needless_if_rotated: Mapping[str, Array] = field(default_factory=dict)
    done: dict[tuple[str, PrecisionSpec], RoundedLayer] = field(default_factory=dict)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    _fed_back: Memo = field(default_factory=Memo)
    """GPTQ's codes, which are the same in every precision that has the same grid."""

    @cached_property
    def mirrors(self) -> Mapping[str, str]:
        return table_mirrors(self.layers)

    @cached_property
    def copies(self) -> dict[str, str]:
        leaders = {name: x.follows for name, x in self.layers.items() if x.follows}
        return leaders | {leader: name for name, leader in leaders.items()}

    def round_all(self, choices: Choices, ranges: Ranges) -> dict[str, RoundedLayer]:
        keys = [(name, c.spec) for name, c in choices.items() if not c.spec.is_float]
        same = {key: self._same_as(*key, choices) for key in keys}
        missing = [key for key in dict.fromkeys(same.values()) if key not in self.done]
        work = ordered_map(lambda key: self._resumed(*key), missing, self.threads)
        outcomes = track(work, "rounding", len(missing)) if len(missing) > 1 else work
        self.done |= zip(missing, list(outcomes), strict=True)
        rounded = {key[0]: self._fitting(*same[key], ranges) for key in keys}
        return tie_tables(self.layers, self.mirrors, choices, rounded)

    def _resumed(self, name: str, precision: PrecisionSpec) -> RoundedLayer:
        layer = self.layers[name]
        rounded = partial(self.round, layer, precision, self.first_ranges)
        if self.checkpoint.folder is None or not layer.is_product:
            return rounded()
        types = RoundedLayer, RoundedWeight, TokenScale
        key = name, precision.name
        return _with_codes(
            self.checkpoint.once(key, lambda: _with_codes(rounded(), _plain), types), _tensor
        )

    def _same_as(
        self, name: str, spec: PrecisionSpec, choices: Choices
    ) -> tuple[str, PrecisionSpec]:
        """A branch copy takes the other's integers, so that they are stored once."""
        other = self.copies.get(name)
        only_stores = spec.stores_only and not spec.floating
        if other and only_stores and choices[other].spec.multiplies_bytes:
            return other, choices[other].spec
        leader = self.layers[name].follows
        return leader if leader and choices[leader].spec == spec else name, spec

    def _fitting(self, name: str, precision: PrecisionSpec, ranges: Ranges) -> RoundedLayer:
        """Rounded anew in the rare case that narrower ranges would make the bias overflow."""
        done, layer = self.done[name, precision], self.layers[name]
        least = np.ravel(_least_scale(layer, precision, ranges))
        fits = np.all(done.weights[0].scale >= 0.99 * least)
        return done if fits else self.round(layer, precision, ranges)

    def round(
        self, layer: Layer, precision: PrecisionSpec, ranges: Ranges, rows: Array | None = None
    ) -> RoundedLayer:
        form = weight_format(layer, precision, ranges.format)
        feedback = round_with_feedback
        if rows is None and self.rows is not None and precision.weight_bits <= 8:
            key, rows = (layer.name, form, precision.rotates), self.rows.of(layer)
            feedback = feedback if precision.blocks else partial(self._with_feedback, key)
        token_scale, unsmoothed = None, None
        if precision.rotates:
            token_scale, unsmoothed = TokenScale(), self.needless_if_rotated.get(layer.name)
            layer, rows = _rotated(layer, rows, unsmoothed)
        elif precision.writer == "per-token":
            token_scale = _token_scale(layer, rows, ranges)
        weights, roundings = [], []
        # Beside the error of 4-bit layers, feedback on 8 bits would only cost time.
        is_fine = precision.blocks and precision.weight_bits > ranges.format.precision.weight_bits
        is_mirror = layer.name in self.mirrors and precision.weight_bits >= 8
        for weight in layer.weights:
            matrix = weight.matrix()
            grid = fit_grid(matrix, form, weight.positions, _least_scale(layer, precision, ranges))
            if rows is None:
                rounding = round_blind(matrix, grid)
            else:
                rounding = round_for_rows(
                    matrix,
                    grid,
                    rows,
                    positions=weight.positions,
                    by_row=layer.kind == "dense",
                    has_bias=layer.takes_bias,
                    # Feedback suits the weights to one use, and they could not then be shared.
                    feedback=None if weight.shared or is_mirror or is_fine else feedback,
                    quantize_input=_input_quantizer(layer, precision, ranges, token_scale),
                )
            weights.append(_stored(weight, rounding.codes, grid, form, precision.suits == "dense"))
            roundings.append(rounding)
        sqnr_db = min(rounding.sqnr_db for rounding in roundings)
        if rows is None and precision.static_bits and layer.kind != "table":
            input_db = ranges.of(layer.input, precision.static_bits).sqnr_db
            sqnr_db = -10 * float(np.log10(10 ** (-sqnr_db / 10) + 10 ** (-input_db / 10)))
        bias = _corrected_bias(layer, roundings[0])
        second = (
            second_part(layer.weight.tensor.numpy(), weights[0]) if precision.two_parts else None
        )
        kept = _kept(roundings[0])
        return RoundedLayer(
            tuple(weights), sqnr_db, bias, token_scale, None, kept, second, unsmoothed
        )

    def _with_feedback(
        self, key: object, matrix: Array, grid: WeightGrid, rows: Array, positions: int = 1
    ) -> Array:
        def codes() -> ir.TensorProtocol:
            return stash(round_with_feedback(matrix, grid, rows, positions))

        return np.asarray(self._fed_back.once((key, hash(grid.scale.tobytes())), codes))


def _with_codes(layer: RoundedLayer, convert: Callable[[Any], Any]) -> RoundedLayer:
    return replace(layer, weights=tuple(replace(x, codes=convert(x.codes)) for x in layer.weights))


def _plain(codes: ir.TensorProtocol) -> tuple[Array, int]:
    return np.ascontiguousarray(codes.numpy()).view(np.uint8), int(codes.dtype)


def _tensor(plain: tuple[Array, int]) -> ir.TensorProtocol:
    return stash(ir.Tensor(plain[0].view(ir.DataType(plain[1]).numpy())))


def _rotated(layer: Layer, rows: Array | None, scale: Array | None) -> tuple[Layer, Array | None]:
    scale = np.ones(1, np.float32) if scale is None else scale
    matrix = rotated_weights(layer.weight.matrix() / scale[:, None])
    weight = replace(layer.weight, tensor=ir.Tensor(layer.weight.from_matrix(matrix)))
    return replace(layer, weights=(weight,)), None if rows is None else rotated_rows(rows * scale)


def _least_scale(layer: Layer, precision: PrecisionSpec, ranges: Ranges) -> Array | float:
    """The weight scale under which the bias, in int32 at input scale x weight scale, overflows."""
    if not precision.static_bits or layer.bias is None or not ranges.format.target.integer_bias:
        return 0.0
    input_scale, _ = ranges.parameters(layer.input, precision.static_bits)
    bias = np.abs(layer.bias.tensor.numpy()).astype(np.float64)
    if len(bias) != layer.weight.shape[layer.weight.axis]:
        return float(bias.max()) / input_scale / _BIAS_LIMIT
    return np.asarray(bias.reshape(layer.weight.groups, 1, -1) / input_scale / _BIAS_LIMIT)


def _token_scale(layer: Layer, rows: Array | None, ranges: Ranges) -> TokenScale | None:
    statistics = ranges.statistics.get(ranges.owner(layer.input))
    if rows is None or statistics is None:
        return None
    return fit_token_scale(rows[0, :: 1 + rows.shape[1] // 256], statistics.minimum, ranges.grid(8))


def _input_quantizer(
    layer: Layer, precision: PrecisionSpec, ranges: Ranges, token_scale: TokenScale | None
) -> Callable[[Array], Array]:
    if token_scale is not None:
        return partial(token_scale.fake_quantize, grid=ranges.grid(8))
    if not precision.static_bits:
        return np.asarray
    bits = precision.static_bits
    scale, zero_point = ranges.parameters(layer.input, bits)
    return partial(fake_quantize, scale=scale, zero_point=zero_point, grid=ranges.grid(bits))


def _stored(
    weight: Weight, codes: Array, grid: WeightGrid, form: WeightFormat, as_matmul: bool
) -> RoundedWeight:
    if form.packed and form.bits == 8:
        blocks = packed_blocks(codes[0].view(np.uint8) + np.uint8(form.byte_zero), form.block, 8)
        scale = grid.scale[0].T.copy()
        return RoundedWeight(stash(blocks), scale, 0, form.block, None, 8, form.byte_zero)
    if form.floating:
        codes = codes.astype(FLOATS[form.bits])
    if form.block and form.symmetric:
        return RoundedWeight(
            stash(ir.Tensor(_whole(codes[0], form), ir.DataType.INT4)), grid.scale[0], 0, form.block
        )
    if form.block:
        zero_point = -grid.low[0].astype(np.int8)
        unsigned = codes[0] + np.repeat(zero_point, form.block, axis=0)[: codes.shape[1]]
        if form.packed:
            blocks = packed_blocks(unsigned.view(np.uint8), form.block, form.bits)
            zeros = packed_rows(zero_point.view(np.uint8).T, form.bits)
            return RoundedWeight(
                stash(blocks), grid.scale[0].T.copy(), 0, form.block, zeros, form.bits
            )
        packed = stash(ir.Tensor(_whole(unsigned, form).view(np.uint8), ir.DataType.UINT4))
        return RoundedWeight(packed, grid.scale[0], 0, form.block, zero_point.view(np.uint8))
    scale = np.asarray(grid.scale.flat[0]) if form.per_tensor else grid.scale.ravel()
    if as_matmul:
        return RoundedWeight(stash(codes[0]), scale, 1)
    return RoundedWeight(stash(weight.from_matrix(codes)), scale, weight.axis)


def _whole(codes: Array, form: WeightFormat) -> Array:
    return np.pad(codes, ((0, -len(codes) % form.block * form.whole_blocks), (0, 0)))


def _corrected_bias(layer: Layer, rounding: Rounding) -> Array | None:
    if layer.bias is None:
        return rounding.bias_change
    bias = layer.bias.tensor.numpy()
    return bias if rounding.bias_change is None else bias + rounding.bias_change


def _kept(rounding: Rounding) -> tuple[str, ...]:
    used = {
        "error-feedback rounding": rounding.used_feedback,
        "bias correction": rounding.bias_change is not None,
    }
    return tuple(name for name, kept in used.items() if kept)
