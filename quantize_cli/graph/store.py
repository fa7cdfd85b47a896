"""Large tensors live in scratch files, one each, instead of in memory.

A model is then a small graph: cheap to copy, serialize and hand to the runtime, at any size.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import onnx
import onnx_ir as ir

from quantize_cli.numerics.tensors import Array
from quantize_cli.support.scratch import ScratchFile

INLINE_BYTES = 16 * 1024  # Smaller tensors cost less in memory than as a file each.

_live: weakref.WeakValueDictionary[str, StoredTensor] = weakref.WeakValueDictionary()


class StoredTensor(ir.ExternalTensor):
    """A tensor whose scratch file is removed with the last reference to it."""

    def __init__(
        self, dtype: ir.DataType, shape: ir.Shape, write: Callable[[BinaryIO], object]
    ) -> None:
        self._file = ScratchFile(".bin")
        path = self._file.path
        with self._file.appending() as file:
            write(file)
        size = path.stat().st_size
        super().__init__(path.name, 0, size, dtype, shape=shape, name="", base_dir=path.parent)
        _live[path.name] = self

    def numpy(self) -> Array:
        if self.dtype.bitwidth < 8:
            return super().numpy()
        # Read, not mapped: mapped pages would stay resident for as long as the model lives.
        return np.fromfile(self.path, self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return Path(self.path).read_bytes()


def stash(values: Array | ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor with these values: in memory if small, otherwise in a scratch file."""
    if isinstance(values, StoredTensor):
        return values
    if isinstance(values, np.ndarray | np.generic):
        values = ir.Tensor(np.asarray(values, order="C"))
    if values.dtype == ir.DataType.STRING or values.nbytes < INLINE_BYTES:
        return values
    return StoredTensor(
        values.dtype, ir.Shape(values.shape.numpy()), cast("ir.Tensor[Any]", values).tofile
    )


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Undo `ir.to_proto` for a model that is still alive, sharing its stored tensors."""
    model = ir.from_proto(proto)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _live[str(value.const_value.location)]
    return model


def as_file(proto: onnx.ModelProto) -> ScratchFile:
    """The model as a working file, which lies beside its stored tensors."""
    scratch = ScratchFile(".onnx")
    with scratch.appending() as file:
        file.write(proto.SerializeToString())
    return scratch


def fingerprint(tensor: ir.TensorProtocol) -> str:
    """Equal for equal tensors. A stored tensor is read for it only once."""
    if isinstance(tensor, StoredTensor) and "fingerprint" in tensor.meta:
        return str(tensor.meta["fingerprint"])
    digest = f"{tensor.dtype}{tensor.shape}{hashlib.sha256(tensor.tobytes()).hexdigest()}"
    if isinstance(tensor, StoredTensor):
        tensor.meta["fingerprint"] = digest
    return digest
