"""A table in two parts. The rows of the commonest tokens often have one value far above the rest,
which leaves the others few steps. A second, small table holds what rounding took from such rows.
"""

import numpy as np

from quantize_cli.graph.store import stash
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.types import RoundedWeight, SecondPart

_ONE_IN = 128  # Of the rows. The table grows by as much.


def second_part(table: Array, first: RoundedWeight) -> SecondPart:
    """Its first row is zeros, for all the others."""
    steps = np.broadcast_to(first.scale, len(table))
    sizes = np.sqrt(np.einsum("rk,rk->r", table, table))
    rows = np.argsort(sizes / steps + np.where(sizes, 0, np.inf))[: 1 + len(table) // _ONE_IN]
    places = np.zeros(len(table), np.int32)
    places[rows] = 1 + np.arange(len(rows))
    left = table[rows] / steps[rows, None] - first.codes.numpy()[rows]
    codes = np.pad(np.rint(254 * left).clip(-127, 127).astype(np.int8), ((1, 0), (0, 0)))
    scale = np.append(1, steps[rows] / 254).astype(np.float32)
    return SecondPart(places, RoundedWeight(stash(codes), scale, 0))
