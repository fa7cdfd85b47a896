"""Large tensors live in scratch files, one each, instead of in memory.

A model is then a small graph: cheap to copy, serialize and hand to the runtime, at any size.
"""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import onnx
import onnx_ir as ir

from quantize_cli.graph import protos
from quantize_cli.numerics.tensors import Array
from quantize_cli.support.scratch import ScratchFile

INLINE_BYTES = 16 * 1024  # Smaller tensors cost less in memory than as a file each.

_DERIVED_BYTES = 3 << 30  # Of derived tensors, the latest so many stay on disk for the next reader.

_written: weakref.WeakKeyDictionary[DerivedTensor, StoredTensor] = weakref.WeakKeyDictionary()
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

    def on_disk(self) -> StoredTensor:
        """One whose file exists for as long as it is held."""
        return self


class DerivedTensor(StoredTensor):
    """Float32 values that are computed whenever they are read, so that a model has no copy."""

    def __init__(self, shape: Sequence[int], compute: Callable[[], Array]) -> None:
        self._compute, path = compute, ScratchFile(".bin").path
        size, form = 4 * math.prod(shape), ir.Shape(shape)
        ir.ExternalTensor.__init__(
            self, path.name, 0, size, ir.DataType.FLOAT, shape=form, name="", base_dir=path.parent
        )
        _live[path.name] = self

    def numpy(self) -> Array:
        written = _written.get(self)
        return np.asarray(self._compute(), np.float32) if written is None else written.numpy()

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()

    def on_disk(self) -> StoredTensor:
        written = _written.pop(self, None) or StoredTensor(
            self.dtype, self.shape, lambda file: np.ascontiguousarray(self.numpy()).tofile(file)
        )
        _written[self], room = written, _DERIVED_BYTES
        for tensor in reversed(list(_written)):
            if (room := room - (tensor.length or 0)) < 0 and tensor is not self:
                _written.pop(tensor, None)
        return written


def rewritten(
    tensor: ir.TensorProtocol, change: Callable[[Array], Array], shape: Sequence[int] | None = None
) -> ir.TensorProtocol:
    """With changed values, in float32. A large one of 16 bits never gets a lasting copy."""
    if isinstance(tensor, DerivedTensor) or (
        isinstance(tensor, StoredTensor) and tensor.dtype.bitwidth == 16
    ):
        return DerivedTensor(shape or tensor.shape.numpy(), lambda: change(tensor.numpy()))
    return stash(np.asarray(change(tensor.numpy()), np.float32))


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


class ModelFile(ScratchFile):
    """The model as a working file, which lies beside its stored tensors and holds on to them."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(".onnx")
        self._tensors = []
        for tensor in filter(protos.is_external, protos.tensors(proto)):
            if isinstance(
                held := _live.get(protos.external_entries(tensor)["location"]), DerivedTensor
            ):
                self._tensors.append(written := held.on_disk())
                protos.point_at(tensor, str(written.location), 0, written.nbytes)
        with self.appending() as file:
            file.write(proto.SerializeToString())


def fingerprint(tensor: ir.TensorProtocol) -> str:
    """Equal for equal tensors. A stored tensor is read for it only once."""
    if isinstance(tensor, StoredTensor) and "fingerprint" in tensor.meta:
        return str(tensor.meta["fingerprint"])
    digest = f"{tensor.dtype}{tensor.shape}{hashlib.sha256(tensor.tobytes()).hexdigest()}"
    if isinstance(tensor, StoredTensor):
        tensor.meta["fingerprint"] = digest
    return digest
