"""What this machine's integer kernels are like."""

import functools
import platform

import numpy as np
import onnx_ir as ir

from quantize_cli.runtime.session import Machine, Session

_PRODUCT = """
<ir_version: 7, opset_import: ["" : 13]>
product (uint8[4, 64] a, int8[64, 16] b) => (int32[4, 16] y) { y = MatMulInteger(a, b) }
"""


@functools.cache
def kernels_saturate() -> bool:
    """Whether full-range int8 weights overflow here, as they do on x86 without VNNI."""
    feed = {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    product = Session(ir.from_onnx_text(_PRODUCT), Machine()).run(feed)["y"]
    return bool((product != 64 * 255 * 127).any())


def processor_kind() -> str:
    """ "arm", "vnni" or "x86"."""
    if platform.machine().lower().startswith(("arm", "aarch")):
        return "arm"
    return "x86" if kernels_saturate() else "vnni"
