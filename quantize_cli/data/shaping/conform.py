"""Making arrays fit a model's inputs, or saying why they do not."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

Shape = tuple[int, ...]


def show_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    sizes = ["?" if size is None else str(size) for size in shape]
    # Beside a name, a bare "x" would read as one of its letters.
    return (" x " if any(re.search(r"[^\W\d]", size) for size in sizes) else "x").join(
        sizes
    ) or "scalar"


def show_inputs(inputs: Sequence[TensorSpec]) -> str:
    shown = [f"{spec.name} ({spec.dtype}, {show_shape(spec.shape)})" for spec in inputs[:8]]
    return ", ".join(shown) + (f" and {len(inputs) - 8} more" if len(inputs) > 8 else "")


def fixed_size(spec: TensorSpec, axis: int) -> int | None:
    if spec.shape is None or not -len(spec.shape) <= axis < len(spec.shape):
        return None
    size = spec.shape[axis]
    return size if isinstance(size, int) and size >= 0 else None


def fits(shape: Shape, spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(
        fixed_size(spec, axis) in (None, size) for axis, size in enumerate(shape)
    )


def fixed_batch(spec: TensorSpec) -> int:
    """How many rows the input insists on. A lone vector or a 3xHxW image has no batch axis."""
    size = fixed_size(spec, 0) or 1
    rank = len(spec.shape or ())
    return 1 if rank < 2 or (rank, size) == (3, 3) else size


def fits_as_row(shape: Shape, spec: TensorSpec) -> bool:
    """Whether this is one row of the input, without the batch axis."""
    return spec.shape is not None and fits((fixed_batch(spec), *shape), spec)


def pin_shapes(inputs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> tuple[TensorSpec, ...]:
    """Apply --input-shape. A symbol that it settles is settled in every input."""
    specs = {spec.name: spec for spec in inputs}
    symbols: dict[int | str | None, int] = {}
    for name, shape in shapes.items():
        if name not in specs or not fits(shape, specs[name]):
            raise InputError(
                f"--input-shape {name}:{show_shape(shape)} fits no input. "
                f"Use a name and the fixed sizes of: {show_inputs(inputs)}."
            )
        pairs = zip(specs[name].shape or (), shape, strict=False)
        symbols |= {dim: size for dim, size in pairs if isinstance(dim, str) and dim != "?"}

    def pin(spec: TensorSpec) -> TensorSpec:
        known = spec.shape and tuple(symbols.get(dim, dim) for dim in spec.shape)
        return replace(spec, shape=tuple(shapes[spec.name]) if spec.name in shapes else known)

    return tuple(map(pin, inputs))


def conform(arrays: Mapping[str, Array], inputs: Sequence[TensorSpec], where: str) -> Feed:
    """A feed of the right types and shapes, or one row of it where the batch is fixed."""
    feed = {
        spec.name: _cast(_with_batch_axis(arrays[spec.name], spec, where), spec, where)
        for spec in inputs
    }
    floats = [values for values in feed.values() if values.dtype.kind == "f" and values.size]
    if floats and not any(np.isfinite(values).any() for values in floats):
        raise InputError(
            f"{where}: no finite value, only NaN or infinity. "
            "Remove this sample, or mend the step that made it."
        )
    return feed


def shape_error(shape: Shape, spec: TensorSpec, where: str) -> InputError:
    remedy = "Save samples in that shape, with or without the batch axis, singly or stacked"
    channels_last = len(shape) >= 3 and shape[-1] == fixed_size(spec, -3) != fixed_size(spec, -1)
    if channels_last:
        remedy = "The channels seem to come last: transpose them to come before height and width"
    return InputError(
        f"{where}: shape {show_shape(shape)} does not fit input {show_inputs([spec])}. {remedy}."
    )


def _with_batch_axis(values: Array, spec: TensorSpec, where: str) -> Array:
    if fits(values.shape, spec):
        return values
    if values.shape[:1] == (1,) and fits_as_row(values.shape[1:], spec):
        return values
    if fits_as_row(values.shape, spec):
        return values[None]
    raise shape_error(values.shape, spec, where)


def _cast(values: Array, spec: TensorSpec, where: str) -> Array:
    if values.dtype == spec.dtype:
        return np.asarray(values, order="C")
    if spec.dtype.kind in "OSU" and values.dtype.kind in "OSU":
        return values.astype(str).astype(object)
    problem = _type_problem(values, spec)
    if problem is None:
        with np.errstate(all="ignore"):
            cast = values.astype(spec.dtype, order="C")
        if spec.dtype.kind in "biu":
            kept = np.array_equal(cast, values)
        else:
            kept = np.array_equal(np.isfinite(cast), np.isfinite(values))
        if kept:
            return cast
        problem = "the conversion would change them"
    raise InputError(
        f"{where}: {values.dtype} values cannot feed input {show_inputs([spec])}: {problem}. "
        f"Save them as {spec.dtype}, prepared as the model expects."
    )


def _type_problem(values: Array, spec: TensorSpec) -> str | None:
    if values.dtype.kind not in "biuf":
        return "they are not real numbers"
    if spec.dtype.kind in "OSU":
        return "it takes text"
    if values.dtype == np.uint8 and spec.dtype.kind == "f" and values.ndim >= 3:
        return "they look like raw pixels, and the scaling that the model needs is not known"
    return None
