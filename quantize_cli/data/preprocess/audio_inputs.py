"""The inputs of an audio model besides the sound."""

import re
from typing import Literal

import numpy as np

from quantize_cli.data.shaping.conform import fixed_size
from quantize_cli.numerics.tensors import Array, TensorSpec

AudioRole = Literal["rate", "length", "mask", "state"]

SPEECH_RATE = 16000

_ROLES: tuple[tuple[AudioRole, str, str], ...] = (
    ("rate", r"^(sr|fs|rate)$|sampl(e|ing)_?rate", "iuf"),
    ("length", r"(^|_)len(s|gths?)?$", "iu"),
    ("mask", r"attention_mask", "biuf"),
    ("state", r"state|cache|^hidden|^cell|^[hc](_?(\d+|in|x))?$", "f"),
)


def role_of(spec: TensorSpec) -> AudioRole | None:
    for role, name, kinds in _ROLES:
        if re.search(name, spec.name.lower()) and spec.dtype.kind in kinds:
            return role
    return None


def fill(spec: TensorSpec, rate: int, heard: int, padded: int) -> Array:
    """An input for `heard` steps of sound in a frame of `padded`. State starts at zero."""
    role = role_of(spec)
    if role == "mask":
        return np.asarray(np.arange(padded)[None] < heard, spec.dtype)
    shape = [fixed_size(spec, axis) or 1 for axis in range(len(spec.shape or ()))]
    return np.full(shape, {"rate": rate, "length": heard}.get(str(role), 0), spec.dtype)
