"""For each field of `Options`: what a caller may pass, and the reader that checks it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, get_args

from quantize_cli.calibrate.methods import METHODS
from quantize_cli.errors import InputError
from quantize_cli.plan.precisions import values_of
from quantize_cli.plan.targets import TARGETS
from quantize_cli.recipe import values
from quantize_cli.recipe.effort import EFFORTS
from quantize_cli.recipe.options import Form, Options, PruneOptions, PruneScore, Resize, Share
from quantize_cli.recipe.task_names import LAYOUTS, TASK_NAMES
from quantize_cli.recipe.values import (
    OneOf,
    ValueReader,
    flag,
    path,
    real,
    several,
    suggestion,
    text,
    whole,
)

StrPath: TypeAlias = str | os.PathLike[str]
_Names: TypeAlias = str | Sequence[str]
_Numbers: TypeAlias = float | str | Sequence[float]

_mean = several(real("numbers, such as 0.485,0.456,0.406", lambda _: True), ", ")
_std = several(real("numbers above 0, such as 0.229,0.224,0.225", lambda x: x > 0), ", ")
_percentile = real("a percentage above 50 and up to 100, such as 99.99", lambda x: 50 < x <= 100)
_part = real("auto, or the share to keep, above 0 and up to 1, such as 0.7", lambda x: 0 < x <= 1)
_decibels = real("a number of decibels, such as 25", lambda _: True, unit="db")
_drop = real("a percentage from 0 to 100, such as 1", lambda x: 0 <= x <= 100, unit="%")
_agreement = real("a percentage from 1 to 100, such as 97", lambda x: 1 <= x <= 100, unit="%")
_speedup = real("a factor above 0, such as 1.5", lambda x: x > 0, unit="x")


def _decoder(value: object) -> str | Callable[..., object]:
    if callable(value) or ".py" in text(value):
        return values.metric(value)
    return OneOf([*LAYOUTS, "FILE.py:NAME"])(value)


def _share(value: object) -> Share:
    return "auto" if str(value).lower() == "auto" else _part(value)


def _padded_length(value: object) -> int:
    return 0 if str(value).lower() == "none" else whole(0, 1 << 20)(value)


def _pairs(value: object) -> tuple[str, ...]:
    pairs = [f"{a}={b}" for a, b in value.items()] if isinstance(value, Mapping) else value
    return several(text)(pairs)


class Settings(TypedDict, total=False):
    """The options of the command line, as keyword arguments. None means the default."""

    revision: Annotated[str | None, text]

    samples: Annotated[int, whole(1)]
    batch_size: Annotated[int, whole(1)]
    input_shape: Annotated[Mapping[str, Sequence[int]] | _Names, values.input_shapes]
    seed: Annotated[int, whole(0)]
    labels: Annotated[StrPath | None, path]
    metric: Annotated[str | Callable[..., float] | None, values.metric]

    preprocess: Annotated[StrPath | None, text]
    size: Annotated[int | tuple[int, int] | str | None, values.image_size]
    resize: Annotated[Resize | None, OneOf(get_args(Resize))]
    mean: Annotated[_Numbers | None, _mean]
    std: Annotated[_Numbers | None, _std]
    pixel_range: Annotated[Literal[1, 255] | None, values.pixel_range]
    bgr: Annotated[bool, flag]
    gray: Annotated[bool, flag]

    tokenizer: Annotated[StrPath | None, path]
    text_column: Annotated[str | None, text]
    max_length: Annotated[int | None, whole(1)]
    pad_to: Annotated[int | Literal["none"] | None, _padded_length]
    pad_token: Annotated[str | None, text]

    sample_rate: Annotated[int | None, whole(1000, 768_000)]

    task: Annotated[str, OneOf(["auto", "signal", *TASK_NAMES])]
    decode: Annotated[str | Callable[..., object] | None, _decoder]
    alphabet: Annotated[StrPath | None, path]
    state: Annotated[_Names | Mapping[str, str], _pairs]
    outputs: Annotated[_Names, several(text)]
    driver: Annotated[str | Callable[..., object] | None, values.metric]

    method: Annotated[str, OneOf(METHODS)]
    percentile: Annotated[float, _percentile]
    stats: Annotated[StrPath | Sequence[StrPath], several(path)]
    effort: Annotated[str, OneOf(EFFORTS)]

    exclude: Annotated[_Names, several(text)]
    exclude_op: Annotated[_Names, several(text, ", ")]
    include: Annotated[_Names, several(text)]
    per_tensor: Annotated[bool, flag]
    overrides: Annotated[StrPath | None, path]

    target: Annotated[str, OneOf(TARGETS)]
    mode: Annotated[str, OneOf(values_of("mode"))]
    weights: Annotated[str, OneOf(["int8", *values_of("weights")])]
    block_size: Annotated[int, values.block_size]
    activations: Annotated[str, OneOf(["int8", *values_of("activations"), "float16"])]
    form: Annotated[Form | None, OneOf(get_args(Form))]
    simulate_bits: Annotated[int | None, whole(2, 16)]

    tune: Annotated[bool, flag]
    prune_width: Annotated[Share | None, _share]
    prune_tokens: Annotated[Share | None, _share]
    prune_layers: Annotated[Sequence[int] | str | None, several(whole(1), ", ")]
    prune_score: Annotated[PruneScore, OneOf(get_args(PruneScore))]
    prune_keep_first: Annotated[bool, flag]
    prune_keep_order: Annotated[bool, flag]
    prune_merge: Annotated[bool, flag]
    threads: Annotated[int | None, whole(1, 4096)]
    provider: Annotated[str, text]

    min_sqnr: Annotated[float | None, _decibels]
    min_agreement: Annotated[float | None, _agreement]
    max_drop: Annotated[float | None, _drop]
    min_speedup: Annotated[float | None, _speedup]
    max_size: Annotated[int | str | None, values.byte_count]
    strict: Annotated[bool, flag]


READERS: Mapping[str, ValueReader[Any]] = {
    name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()
}


def make_options(given: Mapping[str, object]) -> Options:
    for name in given:
        if name not in READERS:
            raise InputError(f"There is no option '{name}'.{suggestion(name, READERS)}")
    options = Options(
        **{
            name: read_value(name, value, READERS[name])
            for name, value in given.items()
            if value is not None
        }
    )
    is_plain = given.get("weights") is None and not is_set(options, "mode")
    if is_plain and options.activations in values_of("weights"):
        options = replace(options, weights=options.activations)
    for name in (item.name for item in fields(PruneOptions) if item.name != "prune_width"):
        if options.prune_tokens is None and is_set(options, name):
            raise InputError(
                f"{flag_name(name)} has no meaning without --prune-tokens. "
                "Add the share of tokens to keep, such as --prune-tokens 0.7."
            )
    return options


def read_value(name: str, value: object, read: ValueReader[Any]) -> Any:
    try:
        return read(value)
    except ValueError as error:
        shown = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        raise InputError(f"{flag_name(name)} {shown or repr('')}: {error}") from None


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_set(options: Options, name: str) -> bool:
    return bool(getattr(options, name) != getattr(Options(), name))
