"""Rewrites with which onnxruntime's CPU provider gives the numbers of another runtime."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

import onnx_ir as ir

from quantize_cli.graph.blockwise import with_blockwise_inputs
from quantize_cli.graph.half_sums import with_float16_sums
from quantize_cli.graph.htp import with_htp_sums
from quantize_cli.graph.rounded import with_float16_rounding

Imitation = Literal["rounded", "half-sums", "webgpu", "blockwise", "htp"]


class Imitator(NamedTuple):
    rewrite: Callable[[ir.Model], ir.Model]
    """It leaves the model that it is given unchanged."""
    how: str
    """Completes the note "Accuracy for TARGET was checked"."""


IMITATED: Mapping[str, Imitator] = {
    "rounded": Imitator(
        with_float16_rounding, "with each float16 node's result rounded, as a GPU rounds it"
    ),
    "half-sums": Imitator(
        with_float16_sums, "with the error of ARM's float16 sums, which x86 does not have"
    ),
    "webgpu": Imitator(
        partial(with_float16_sums, on_cpu=False), "with the error of WebGPU's float16 sums"
    ),
    "blockwise": Imitator(
        with_blockwise_inputs,
        "in exact arithmetic, but with any float16 result rounded, and the input of any "
        "weight-only dense layer rounded to 8 bits, as it is with VNNI",
    ),
    "htp": Imitator(
        with_htp_sums, "in exact arithmetic, but with the HTP's coarser sums in any 16-bit layer"
    ),
}
