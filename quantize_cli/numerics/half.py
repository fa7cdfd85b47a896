"""Which values float16 can hold."""

import numpy as np

from quantize_cli.numerics.affine import LARGEST_FLOAT
from quantize_cli.numerics.tensors import Array

SMALLEST_NORMAL = 2.0**-14
"""Under this, each halving of a value loses one of its eleven bits."""
MASK = -1e4
"""Low enough to give a probability of zero, and several of them can still be added up."""


def holds_peak(peak: float, room: float = 1) -> bool:
    """Whether a tensor with this largest magnitude neither overflows nor vanishes."""
    return peak <= 0 or SMALLEST_NORMAL * room <= peak <= LARGEST_FLOAT[16] / room


def fits_float16(values: Array) -> bool:
    return holds_peak(max(float(values.max(initial=0)), -float(np.min(values, initial=0))))
