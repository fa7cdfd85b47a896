"""The sizes at which a number means "leave this out", and is no value to be quantized."""

import math

import numpy as np

from quantize_cli.numerics.tensors import Array

CONSTANT_MASK = 1e4
"""In a constant that is added to a tensor: -10000 is the mildest mask in use."""

HUGE = 1e30
"""In a tensor's values, where a language model has real ones of 1e4."""

SOFT_MASK = -128.0
"""Low enough to give a probability of zero, and small enough for a 16-bit scale."""


_MILDEST_MASK = -9_800.0  # -10000, less its spread.
_ANY_VALUE_BELOW = -1e8  # No real activation is this low, whatever its digits.
_FLOAT16_LOWEST = -65_504.0
_SPREAD = 0.02
"""A mask is added to scores, so masked values scatter a little around it."""
_GAP = 16  # A mask is this many times larger than any real value beside it.


def may_hold_masks(minimum: float, maximum: float) -> bool:
    """Whether `without_masks` could drop anything from values with these extremes."""
    return not (minimum > -HUGE and maximum < HUGE) or _is_usual_mask(minimum)


def without_masks(flat: Array) -> Array:
    """Drops NaNs, infinities, huge values, and additive masks such as -1e4 and -1e9.

    Language models have real activations of that size, which must stay. So a mask has to be a
    usual constant, occur more than once, and lie far from every other value.
    """
    flat = flat[np.abs(flat) < HUGE]
    lowest = float(flat.min(initial=0))
    if not _is_usual_mask(lowest):
        return flat
    others = flat[flat > lowest * (1 - _SPREAD)]
    apart = others.size > 0 and np.abs(others).max() * _GAP < -lowest
    return others if apart and flat.size - others.size > 1 else flat


def _is_usual_mask(value: float) -> bool:
    if value > _MILDEST_MASK:
        return False
    usual = (-(10.0 ** round(math.log10(-value))), _FLOAT16_LOWEST)
    return value < _ANY_VALUE_BELOW or any(abs(value / mask - 1) < _SPREAD for mask in usual)
