"""The one line that says what data was found."""

import itertools
from collections.abc import Sequence

import numpy as np

from quantize_cli.data.selection import Pick
from quantize_cli.data.shaping.conform import show_shape
from quantize_cli.numerics.padding import READ
from quantize_cli.numerics.tensors import Array

_LOOKED_AT = 8  # Each is read once more, for one line of the summary.
_INPUTS_SHOWN = 3


def describe(origin: str, available: int, picks: Sequence[Pick]) -> str:
    """Shapes and ranges are those of a few of the samples, evenly spread."""
    looked_at = picks[:: -(-len(picks) // _LOOKED_AT)]
    seen: dict[str, list[tuple[tuple[int, ...], Array]]] = {}
    for pick in looked_at:
        for name, values in pick.sample.read().items():
            seen.setdefault(name, []).append((values.shape, _extremes(values)))
    seen.pop(READ, None)
    parts = [_input(name, found) for name, found in itertools.islice(seen.items(), _INPUTS_SHOWN)]
    if len(seen) > _INPUTS_SHOWN:
        parts.append(f"{len(seen) - _INPUTS_SHOWN} more inputs")
    count = f"{len(picks):,}" + (f" of {available:,}" if available > len(picks) else "")
    return f"{count} sample{'s' * (available != 1)} from {origin}: {'; '.join(parts)}"


def _extremes(values: Array) -> Array:
    finite = values[np.isfinite(values)] if values.dtype.kind in "biuf" else np.empty(0)
    return np.array([finite.min(), finite.max()] if finite.size else [], float)


def _input(name: str, found: Sequence[tuple[tuple[int, ...], Array]]) -> str:
    sizes = zip(*(shape for shape, _ in found), strict=False)
    shape = show_shape([min(s) if min(s) == max(s) else f"({min(s)}-{max(s)})" for s in sizes])
    ends = np.concatenate([extremes for _, extremes in found])
    if not ends.size:
        return f"{name} {shape}"
    low, high = (f"{end:.{3 if abs(end) < 100 else 6}g}" for end in (ends.min(), ends.max()))
    return f"{name} {shape} in [{low}, {high}]"
