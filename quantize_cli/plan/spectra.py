"""A front end that turns sound into a spectrum: a fixed basis, and the way on to a logarithm.

A logarithm shows bins that are 80 dB under the loudest, and rounding the basis, or anything that
it reads or writes, leaks the loud ones into them.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import is_op, name_of, reached
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.operators import WEIGHTED

_SHORTEST, _FEWEST = 32, 8  # Steps in a filter, and filters.
_LOOKED_AT = 32
_PURITY = 0.98  # Of a filter's energy, the share round its own frequency.
_FEW_CONSTANTS = 64  # A filter such as a pre-emphasis, and no learned layer.


def spectral_nodes(model: ir.Model, layers: Mapping[str, Layer]) -> dict[str, str]:
    """Those that stay exact, each with the reason."""
    nodes = list(model.graph.all_nodes())
    bases = {x for x in nodes if name_of(x) in layers and is_basis(layers[name_of(x)])}
    transforms = bases | {node for node in nodes if is_op(node, "STFT", "DFT")}
    if not transforms:
        return {}
    learned = {
        node
        for node in nodes
        if (layer := layers.get(name_of(node))) and layer.parameters > _FEW_CONSTANTS
    } - bases
    # One learned layer may lie between the two, as a trained filter bank does.
    after = reached(transforms, ir.Node.successors, learned)
    before = reached((x for x in nodes if is_op(x, "Log")), ir.Node.predecessors, learned)
    way = after & before
    feeding = reached(transforms & way, ir.Node.predecessors, learned) - learned
    why = "it makes a spectrum, whose faint parts a logarithm shows"
    reasons = dict.fromkeys(map(name_of, way | feeding), why)
    return reasons | dict.fromkeys(map(name_of, bases), "it is a fixed Fourier or mel basis")


def is_basis(layer: Layer) -> bool:
    shape, family = layer.weight.shape, WEIGHTED[layer.op_type].family
    sizes = [size for size in shape if size > 1]
    if family == "table" or len(sizes) != 2 or max(sizes) < _SHORTEST or min(sizes) < _FEWEST:
        return False
    matrix = layer.weight.tensor.numpy().reshape(sizes)
    return any(_is_fourier(x) or _is_filter_bank(x) for x in map(_some_rows, (matrix, matrix.T)))


def _some_rows(matrix: Array) -> Array:
    rows = matrix[:: max(len(matrix) // _LOOKED_AT, 1)].astype(np.float64)
    return np.asarray(rows[rows.any(axis=1) & np.isfinite(rows).all(axis=1)])


def _is_fourier(rows: Array) -> bool:
    """Each row is one tone, under any window, and the tones differ."""
    if len(rows) < _FEWEST or rows.shape[1] < _SHORTEST:
        return False
    energy = np.abs(np.fft.rfft(rows * np.hanning(rows.shape[1]))) ** 2
    tones = energy.argmax(axis=1)
    near = np.abs(np.arange(energy.shape[1]) - tones[:, None]) <= max(3, rows.shape[1] // 32)
    is_pure = (energy * near).sum(axis=1) >= _PURITY * energy.sum(axis=1)
    return bool(is_pure.mean() > 0.8 and len(set(tones)) >= _FEWEST - 1)


def _is_filter_bank(rows: Array) -> bool:
    """Each row weighs one narrow band, and the bands rise from row to row."""
    if len(rows) < _FEWEST or rows.min() < 0:
        return False
    used = rows > 0
    starts, widths = used.argmax(axis=1), used.sum(axis=1)
    is_one_run = rows.shape[1] - used[:, ::-1].argmax(axis=1) - starts == widths
    rises = (np.diff(starts) >= 0).all() and starts[-1] > starts[0]
    return bool(is_one_run.all() and rises and 1 < widths.mean() < rows.shape[1] / 3)
