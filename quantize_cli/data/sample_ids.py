"""The text that is hashed into each sample's id. Arrays are hashed by `hash_feed` instead.

Statistics files store the ids, so no byte of this text may change. It names the classes and
fields as they were when first stored, whatever they are called now.
"""

import hashlib
from collections.abc import Iterable, Sequence

from quantize_cli.data.preprocess.audio_config import SoundPadding
from quantize_cli.data.preprocess.image_steps import ImageSteps
from quantize_cli.numerics.tensors import TensorSpec


def hash_text(*parts: object) -> str:
    """Only for built-in values, whose `repr` is not ours to change."""
    return _hashed(map(repr, parts))


def picture_id(
    content: str, steps: ImageSteps, layout: object, spec: TensorSpec, *, whitened: bool
) -> str:
    fields = _fields(steps, "size resize margin resample scale mean std bgr gray")
    if steps.sizing is not None:
        sizing = _fields(steps.sizing, "rule edges multiple crop pad divisor")
        fields += f", sizing=Sizing({sizing})"
    frame = f"_Layout({_fields(layout, 'channels channels_first height width')})"
    parts = repr(content), f"Recipe({fields})", frame, repr(spec.name), repr(spec.dtype.str)
    return _hashed([*parts, *["'on white'"] * whitened])


def clip_id(
    content: str,
    index: int,
    steps: object,
    sound: TensorSpec,
    inputs: Sequence[TensorSpec],
    padding: SoundPadding | None,
    *,
    is_sequence: bool,
) -> str:
    """Of one piece of a file. `padding` is None where it is left out of the id."""
    recipe = f"_Recipe(sound={_spec(sound)}, {_fields(steps, 'rate length normalize mel')})"
    key = [repr(index), recipe, _tuple(map(_spec, inputs)), "'sequence'" if is_sequence else "True"]
    if padding is not None:
        key.append(f"SoundPadding({_fields(padding, 'value left normalized')})")
    return _hashed([repr(content), _tuple(key)])


def _spec(spec: TensorSpec) -> str:
    return f"TensorSpec({_fields(spec, 'name dtype shape')})"


def _fields(value: object, names: str) -> str:
    return ", ".join(f"{name}={getattr(value, name)!r}" for name in names.split())


def _tuple(texts: Iterable[str]) -> str:
    parts = list(texts)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def _hashed(texts: Iterable[str]) -> str:
    return hashlib.sha256(_tuple(texts).encode()).hexdigest()
