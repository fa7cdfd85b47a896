"""Embedding tables that are also a layer's weight, as in language models, are stored once."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.types import Choices, RoundedLayer, Tie

_LEAST_DB = 30.0
"""A table that the layer's integers give less exactly than this keeps its own."""
_ROWS = 2048  # Enough to fit a factor for each column, without reading the whole table.


def table_mirrors(layers: Mapping[str, Layer]) -> frozenset[str]:
    """The dense layers that have an output channel for each row of a table, with its values."""
    return frozenset(
        name
        for table in layers.values()
        if table.kind == "table"
        for name, layer in layers.items()
        if layer.kind == "dense"
        and table.weight.shape == (layer.weight.shape[layer.weight.axis], layer.weight.inputs)
        and _fit(table, layer.weight.matrix()[0].T, 1.0)[1] > 60
    )


def tie_tables(
    layers: Mapping[str, Layer], choices: Choices, rounded: dict[str, RoundedLayer]
) -> dict[str, RoundedLayer]:
    tables = [
        layers[name]
        for name in rounded
        if layers[name].kind == "table" and choices[name].spec.stores_only
    ]
    for table in tables:
        for name, other in rounded.items():
            weight = other.weights[0]
            shape = tuple(weight.codes.shape.numpy())
            fits = (shape if weight.axis == 0 else shape[::-1]) == table.weight.shape
            if fits and layers[name].kind == "dense" and weight.scale.ndim == 1:
                codes = np.moveaxis(weight.codes.numpy(), weight.axis, 0)
                factors, sqnr_db = _fit(table, codes, weight.scale[:, None])
                if sqnr_db >= _LEAST_DB:
                    tie = Tie(name, factors)
                    rounded[table.name] = replace(rounded[table.name], tie=tie, sqnr_db=sqnr_db)
    return rounded


def _fit(table: Layer, rows: Array, scale: Array | float) -> tuple[Array, float]:
    """The factor for each column that best turns these rows into the table, and how well."""
    step = 1 + len(rows) // _ROWS
    wanted = table.weight.tensor.numpy()[::step].astype(np.float64)
    given = rows[::step] * np.broadcast_to(scale, (len(rows), 1))[::step].astype(np.float64)
    factors = (wanted * given).sum(axis=0) / (np.square(given).sum(axis=0) + 1e-60)
    noise = np.square(given * factors - wanted).sum()
    return factors.astype(np.float32), decibels(np.square(wanted).sum(), noise)
