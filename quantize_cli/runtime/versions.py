"""Refuses a model whose format is newer than the installed runtime."""

import functools

import onnx
import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.graph import protos
from quantize_cli.runtime.session import Machine, RunError, Session

# Every onnxruntime that this package accepts loads these, so it need not be asked.
_SAFE_IR, _SAFE_OPSET = 10, 22


def check_versions(model: onnx.ModelProto, label: str) -> None:
    opset = protos.opset_of(model)
    if opset > _SAFE_OPSET and not _loads(_SAFE_IR, opset):
        newest = _newest_opset()
        raise InputError(
            f"{label}: uses opset {opset}, and the installed onnxruntime loads up to {newest}. "
            f"Upgrade onnxruntime, or export the model with opset {newest} or lower."
        )
    if model.ir_version > _SAFE_IR and not _loads(model.ir_version, _SAFE_OPSET):
        raise InputError(
            f"{label}: has IR version {model.ir_version}, which the installed onnxruntime does "
            f"not load. Upgrade onnxruntime, or save the model with ir_version={_SAFE_IR}."
        )


def _newest_opset() -> int:
    """The highest opset that the installed onnxruntime loads."""
    candidates = range(onnx.defs.onnx_opset_version(), _SAFE_OPSET, -1)
    return next((opset for opset in candidates if _loads(_SAFE_IR, opset)), _SAFE_OPSET)


@functools.cache
def _loads(ir_version: int, opset: int) -> bool:
    """onnxruntime does not publish its limits, so it is shown a model that only returns x."""
    x = ir.val("x", ir.DataType.FLOAT, [1])
    graph = ir.Graph([x], [x], nodes=[], opset_imports={"": opset}, name="probe")
    try:
        Session(ir.Model(graph, ir_version=ir_version), Machine(), "none")
    except RunError:
        return False
    return True
