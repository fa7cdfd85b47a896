"""Made-up feeds that a model will accept: for running and timing it, not for judging it."""

import re
from collections.abc import Sequence

import numpy as np

from quantize_cli.data.preprocess import audio_inputs, token_inputs
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.shaping.conform import fixed_size
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.lazy import Lazy

TOKENS = 128
PICTURE_SIDE = 224

_WAVEFORM = re.compile(r"audio|wav|speech|signal|input_values")
_STREAM_FRAME = 512


def made_up(count: int, context: Context) -> Sequence[Sample]:
    shapes = _shapes(context)
    context.used.update(("size", "max_length"))
    top = _vocabulary(context) if "ids" in map(token_inputs.role_of, context.inputs) else 2
    longest = max((shape[-1] for shape in shapes.values() if shape), default=1)

    def feed(index: int) -> Feed:
        rng = np.random.default_rng([abs(context.options.seed), index])
        values = {
            spec.name: np.array(_values(spec, shapes[spec.name], rng, top, longest), spec.dtype)
            for spec in context.inputs
        }
        return {name: x[None] for name, x in values.items()} if context.sequences else values

    return Lazy(count, lambda index: Sample(f"random[{index}]", lambda: feed(index)))


def _vocabulary(context: Context) -> int:
    """Only 0 and 1 are sure to be rows of a table of unknown size."""
    size = context.config("config.json").get("vocab_size")
    try:  # A tokenizer may be too large for a config, and is not needed here.
        return max(2, int(size or len(context.config("tokenizer.json")["model"]["vocab"])))
    except (InputError, KeyError, TypeError, ValueError):
        return 2


def _shapes(context: Context) -> dict[str, tuple[int, ...]]:
    """A symbol has one size wherever it occurs."""
    symbols: dict[str, int] = {}

    def size(spec: TensorSpec, axis: int, dim: int | str | None) -> int:
        if (fixed := fixed_size(spec, axis)) is not None:
            return fixed
        likely = _likely_size(spec, axis, str(dim).lower(), context)
        return symbols.setdefault(dim, likely) if isinstance(dim, str) and dim != "?" else likely

    return {
        spec.name: tuple(size(spec, axis, dim) for axis, dim in enumerate(spec.shape or ()))
        for spec in context.inputs
    }


def _likely_size(spec: TensorSpec, axis: int, symbol: str, context: Context) -> int:
    rank = len(spec.shape or ())
    role = token_inputs.role_of(spec)
    if "batch" in symbol or (axis == 0 and (rank > 1 or role in (None, "use_cache"))):
        return 1
    if role == "cache":
        return int(token_inputs.fill(spec, role, {}).shape[axis])
    if audio_inputs.role_of(spec) == "state" and "hidden_states" not in spec.name:
        return 1
    if "rate" in map(audio_inputs.role_of, context.inputs):
        return _STREAM_FRAME
    if any(_WAVEFORM.search(other.name) for other in context.inputs) and rank == 2:
        return audio_inputs.SPEECH_RATE
    if rank == 4 and "mask" not in spec.name:
        channels_last = fixed_size(spec, 3) in (1, 3)
        if axis == 1 and not channels_last:
            return 3
        return (context.options.size or (PICTURE_SIDE,) * 2)[min(axis - 2 + channels_last, 1)]
    if rank > 4:
        return 3 if axis == 1 else 16
    lengths = (fixed_size(s, -1) for s in context.inputs if token_inputs.role_of(s) == "ids")
    return next(lengths, None) or context.options.max_length or TOKENS


def _values(
    spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator, top: int, longest: int
) -> Array:
    role = token_inputs.role_of(spec)
    constants = {"rate": audio_inputs.SPEECH_RATE, "length": longest}
    if (constant := constants.get(str(audio_inputs.role_of(spec)))) is not None:
        return np.full(shape, constant)
    if role in ("types", "cache", "use_cache"):
        return np.zeros(shape)
    if role == "positions":
        return np.broadcast_to(np.arange(shape[-1] if shape else 1), shape or (1,))
    if "mask" in spec.name.lower():
        return np.full(shape, "pad" not in spec.name.lower())
    if spec.dtype.kind in "OSU":
        return np.full(shape, "text")
    if spec.dtype.kind in "biu":
        return rng.integers(
            256 if spec.dtype == np.uint8 else top if role == "ids" else 2, size=shape
        )
    return rng.standard_normal(shape) if shape else np.ones(shape)
