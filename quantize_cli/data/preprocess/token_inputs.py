"""The inputs of a language model, filled from token ids by what their names mean."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from quantize_cli.data.shaping.conform import fixed_size
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

TokenRole = Literal["ids", "mask", "types", "positions", "cache", "use_cache"]

# The first row that matches wins: role, name, kinds of dtype, ranks.
_ROLES: tuple[tuple[TokenRole | None, str, str, Sequence[int]], ...] = (
    (None, r"^decoder_|^encoder_|pad", "biuf", range(9)),
    ("use_cache", r"use_cache", "b", (0, 1)),
    ("mask", r"mask", "biuf", (1, 2)),
    ("types", r"type|segment", "iu", (1, 2)),
    ("positions", r"position|^pos(_|$)", "iu", (1, 2)),
    ("cache", r"past|cache", "f", (3, 4, 5)),
    ("ids", r"(^|_)ids?($|[_:.\d])|token|text|word", "iu", (1, 2)),
)


def role_of(spec: TensorSpec) -> TokenRole | None:
    rank = 2 if spec.shape is None else len(spec.shape)
    for role, name, kinds, ranks in _ROLES:
        if re.search(name, spec.name.lower()) and spec.dtype.kind in kinds and rank in ranks:
            return role
    return None


def token_roles(inputs: Sequence[TensorSpec]) -> dict[str, TokenRole | None]:
    """Where no name says which input takes the ids, the only integer input left does."""
    roles = {spec.name: role_of(spec) for spec in inputs}
    unknown = [spec for spec in inputs if roles[spec.name] is None]
    if "ids" not in roles.values() and len(unknown) == 1:
        spec = unknown[0]
        if spec.dtype.kind == "i" and len(spec.shape or "??") <= 2 and spec.shape != ():
            roles[spec.name] = "ids"
    return roles


def fill(spec: TensorSpec, role: TokenRole | None, tokens: Feed) -> Array:
    """One row of an input. `tokens` has the ids, types and mask of one text."""
    if role == "cache":
        return _empty_cache(spec)
    if role == "use_cache":
        return np.zeros((1,) * len(spec.shape or ()), spec.dtype)
    row = np.arange(len(tokens["ids"])) if role == "positions" else tokens[str(role)]
    return row if spec.shape is not None and len(spec.shape) == 1 else row[None]


def _empty_cache(spec: TensorSpec) -> Array:
    dims = spec.shape or ()
    free = [axis for axis in range(len(dims)) if fixed_size(spec, axis) is None]
    batch = [axis for axis in free if "batch" in str(dims[axis]).lower()] or free[:-1] or [0]
    shape = [fixed_size(spec, axis) or int(axis in batch) for axis in range(len(dims))]
    return np.zeros(shape, spec.dtype)
