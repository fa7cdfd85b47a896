"""Embedding tables that are also a layer's weight, as in language models, are stored once."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.packing import unpacked_rows
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import Choices, RoundedLayer, RoundedWeight, Tie

_LEAST_DB = 24.0
"""A table that the layer's integers give less exactly than this keeps its own."""
_ROWS = 2048  # Enough to fit a factor for each column, without reading the whole table.


def table_mirrors(layers: Mapping[str, Layer]) -> dict[str, str]:
    """The table of each dense layer that has an output channel for each row, with its values."""
    return {
        name: table.name
        for table in layers.values()
        if table.kind == "table"
        for name, layer in layers.items()
        if layer.kind == "dense"
        and table.weight.shape == (layer.weight.shape[layer.weight.axis], layer.weight.inputs)
        and _fit(table, layer.weight.matrix()[0].T[_some_rows(table)].astype(np.float64))[1] > 60
    }


def tie_tables(
    layers: Mapping[str, Layer],
    mirrors: Mapping[str, str],
    choices: Choices,
    rounded: dict[str, RoundedLayer],
) -> dict[str, RoundedLayer]:
    tables = [
        layers[name]
        for name in rounded
        if layers[name].kind == "table" and choices[name].spec.stores_only
    ]
    for table in tables:
        for name, other in rounded.items():
            found = _as_table(other.weights[0], table) if layers[name].kind == "dense" else None
            if found is not None:
                factors, sqnr_db = _fit(table, found)
                spec = choices[table.name].spec
                fits = spec.weight_bits == 8 or choices[name].spec == spec
                # A true mirror's 4 bits are far less exact, and the search weighs that.
                is_mirror = mirrors.get(name) == table.name and not choices[table.name].pinned
                if fits and (
                    sqnr_db >= _LEAST_DB or (is_mirror and choices[name].spec.weight_bits < 8)
                ):
                    is_half = other.weights[0].codes.dtype == ir.DataType.FLOAT16
                    tie = Tie(name, None if is_half and np.allclose(factors, 1, 1e-3) else factors)
                    rounded[table.name] = replace(rounded[table.name], tie=tie, sqnr_db=sqnr_db)
    return rounded


def _as_table(weight: RoundedWeight, table: Layer) -> Array | None:
    """Some of the rows that a table of this shape would read from the layer's integers."""
    shape, some = tuple(weight.codes.shape.numpy()), _some_rows(table)
    if weight.packed_bits and (shape[0], shape[1] * weight.block) == table.weight.shape:
        zeros: Array | int = weight.byte_zero
        if weight.zero_point is not None:
            zeros = unpacked_rows(weight.zero_point[some], 4)[:, : shape[1], None]
        steps = (
            unpacked_rows(weight.codes.numpy()[some], weight.packed_bits).astype(np.float64) - zeros
        )
        return np.asarray((steps * weight.scale[some, :, None]).reshape(len(steps), -1))
    if weight.scale.ndim == 1 and (shape[::-1] if weight.axis else shape) == table.weight.shape:
        codes = np.moveaxis(weight.codes.numpy(), weight.axis, 0)
        return np.asarray(
            codes[some].astype(np.float32) * weight.scale[some, None].astype(np.float64)
        )
    return None


def _some_rows(table: Layer) -> slice:
    return slice(None, None, 1 + table.weight.shape[0] // _ROWS)


def _fit(table: Layer, given: Array) -> tuple[Array, float]:
    """The factor for each column that best turns these rows into the table's, and how well."""
    wanted = table.weight.tensor.numpy()[_some_rows(table)].astype(np.float64)
    factors = (wanted * given).sum(axis=0) / (np.square(given).sum(axis=0) + 1e-60)
    noise = np.square(given * factors - wanted).sum()
    return factors.astype(np.float32), decibels(np.square(wanted).sum(), noise)
