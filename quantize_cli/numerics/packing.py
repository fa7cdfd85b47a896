"""Weights in blocks, as onnxruntime's MatMulNBits reads them."""

import numpy as np

from quantize_cli.numerics.tensors import Array

BYTE_ZERO = 128
"""The zero point of 8-bit blocks, which is the operator's default."""
NIBBLES_ZERO = 16 * 8 + 8
"""That of a byte which is read as two 4-bit values, each with the default zero point of 8."""


def packed_blocks(unsigned: Array, block: int, bits: int) -> Array:
    """From [reduction, channels] to [channels, blocks, bytes]. Padding meets no input."""
    rows = np.pad(unsigned.T, ((0, 0), (0, -len(unsigned) % block)))
    return packed_rows(rows, bits).reshape(len(rows), -1, block * bits // 8)


def packed_rows(rows: Array, bits: int) -> Array:
    """With 4 bits, the first of two values is the low half of their byte."""
    if bits == 8:
        return np.ascontiguousarray(rows)
    even = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))
    return np.ascontiguousarray(even[:, ::2] | even[:, 1::2] << 4)


def unpacked_rows(rows: Array, bits: int) -> Array:
    return rows if bits == 8 else np.stack([rows & 15, rows >> 4], -1).reshape(*rows.shape[:-1], -1)


def as_nibbles(blocks: Array, inputs: int) -> Array:
    """From blocks of bytes to twice as many of 4 bits. Past `inputs`, the weights are zero."""
    rows = blocks.reshape(len(blocks), -1).copy()
    rows[:, inputs:] = NIBBLES_ZERO
    halves = np.hstack([rows >> 4, rows & 15])
    return packed_rows(halves, 4).reshape(len(rows), -1, blocks.shape[2] // 2)
