"""An image processor's settings as steps. A key is obeyed, known to be harmless, or refused."""

from dataclasses import replace
from typing import Any

from PIL.Image import Resampling

from quantize_cli.data.preprocess.configs import ProcessorConfig
from quantize_cli.data.preprocess.image_families import (
    IMAGE_FAMILIES,
    ImageFamily,
    SizingError,
    Values,
    untyped_family,
)
from quantize_cli.data.preprocess.image_steps import ImageSteps, Size, Sizing
from quantize_cli.recipe.options import Resize
from quantize_cli.support.files import reading

_HARMLESS = {
    # About labels, masks and tokens. The scoring of masks obeys the first two.
    *("do_reduce_labels", "reduce_labels", "do_convert_annotations", "format", "num_labels"),
    *("mask_size", "mask_pad_size", "image_seq_length"),
    # About the arrays, whose form the model settles.
    *("data_format", "input_data_format", "device", "return_tensors", "disable_grouping"),
    # Idle without their do_ key, which is checked.
    *("crop_size", "pad_size", "image_mean", "image_std"),
}
_GEOMETRY = {
    *("size", "max_size", "use_square_size", "keep_aspect_ratio", "ensure_multiple_of"),
    *("do_center_crop", "crop_size", "crop_pct", "crop_mode", "do_thumbnail", "do_align_long_axis"),
    *("do_pad", "pad_size", "pad_and_return_pixel_mask", "size_divisor", "size_divisibility"),
}
_SCALING = {"do_normalize", "rescale_offset", "include_top"}
_FLIPS = ("do_flip_channel_order", "do_flip_channels")
_ESSENTIAL = {"image_mean", "image_std", "do_rescale", "rescale_factor", "size"}
_MAX_EDGE = 1 << 16


def steps_from(
    config: ProcessorConfig, *, resized: bool, scaled: bool
) -> tuple[ImageSteps, list[str]]:
    """Also the keys left to the flags, where those settle the geometry or the scaling."""
    untyped = untyped_family(config.values)
    known = config.family(IMAGE_FAMILIES, untyped)
    family = known or untyped
    unread = config.unread(family, _HARMLESS, {*_GEOMETRY, *_SCALING, *_FLIPS})
    # Under an unknown class the other keys would only crowd the message.
    keys = unread if known else [config.type_key]
    values = {key: config.values.get(key, usual) for key, usual in family.defaults.items()}
    if family.defaults.get(_FLIPS[0]) and values[_FLIPS[0]] and values[_FLIPS[1]] is False:
        keys.append(_FLIPS[1])  # Old releases obey the old name, and new ones flip regardless.
    with reading(
        config.path, "an image preprocessor's settings", ValueError, TypeError, ArithmeticError
    ):
        if known is untyped and not config.values.keys() & _ESSENTIAL:
            raise ValueError("it has none of size, rescale_factor, image_mean and image_std")
        steps = _geometry(family, values, config.values, keys)
        _refuse(config, keys, resized=resized, scaled=scaled)
        return _with_colours(steps, family, values), keys


def _refuse(config: ProcessorConfig, keys: list[str], *, resized: bool, scaled: bool) -> None:
    """A key that we cannot place might do either job, so it takes both kinds of flag."""
    needs_resize = [key for key in keys if not resized and key not in _SCALING]
    needs_scaling = [key for key in keys if not scaled and key not in _GEOMETRY]
    flags = ["--resize (and --size for a dynamic input)"] if needs_resize else []
    flags += ["--mean and --std or --pixel-range"] if needs_scaling else []
    if flags:
        refused = list(dict.fromkeys(needs_resize + needs_scaling))
        raise config.refusal(refused, f"Give {', with '.join(flags)} to say what the model needs")


def _with_colours(steps: ImageSteps, family: ImageFamily, values: Values) -> ImageSteps:
    mean, std = steps.mean, steps.std
    if values.get("do_normalize"):
        if values["image_mean"] is None or values["image_std"] is None:
            raise ValueError("do_normalize is set without image_mean and image_std")
        mean, std = _floats(values["image_mean"]), _floats(values["image_std"])
    if values.get("rescale_offset") and values["do_rescale"]:
        mean = tuple(value + 1 for value in mean)
    if values.get("include_top"):  # One more division by image_std.
        power = 2 if values["do_normalize"] else 1
        std = tuple(value**power for value in _floats(values["image_std"]))
    flips = _FLIPS[:1] if family.classes else _FLIPS
    return replace(
        steps,
        scale=float(values["rescale_factor"]) if values["do_rescale"] else 1.0,
        mean=mean,
        std=std,
        bgr=any(values.get(key) for key in flips),
        on_white=bool(values["do_convert_rgb"]),
    )


def _geometry(family: ImageFamily, values: Values, given: Values, refused: list[str]) -> ImageSteps:
    """Goes as far as it can, since flags may settle the keys that it adds to `refused`."""
    sizing = Sizing("keep")
    try:
        sizing = _resizing(values) if values["do_resize"] else sizing
        sizing = _with_frame(sizing, values, given)
        if sizing.rule != "keep":
            sizing = family.adjust(sizing, values)
        if sizing.crop and sizing.pad not in (None, sizing.crop):
            raise SizingError("pad_size")
    except SizingError as error:
        refused.append(str(error))
    # A class that does not resize lends no filter to a resize that the model forces.
    resample = (values if values["do_resize"] else given).get("resample")
    by_edge = isinstance(given.get("size"), dict) and "shortest_edge" in given["size"]
    return replace(
        _simplest(sizing, by_edge),
        resample=Resampling.BILINEAR if resample is None else Resampling(resample),
    )


def _resizing(values: Values) -> Sizing:
    size = values["size"]
    match size:
        case None:
            return Sizing("keep")
        case int() | float() if not values["default_to_square"]:
            limit = values.get("max_size")
            return Sizing("shortest", (_edge(size), _edge(limit, "max_size") if limit else 0))
        case dict():
            size = {name: _edge(edge) for name, edge in size.items() if edge is not None}
            if size.keys() in ({"shortest_edge"}, {"shortest_edge", "longest_edge"}):
                return Sizing("shortest", (size["shortest_edge"], size.get("longest_edge", 0)))
            if size.keys() == {"longest_edge"}:
                return Sizing("longest", (size["longest_edge"], 0))
            if size.keys() == {"max_height", "max_width"}:
                return Sizing("within", (size["max_height"], size["max_width"]))
    return Sizing("exact", _size(size, "size"))


def _with_frame(sizing: Sizing, values: Values, given: Values) -> Sizing:
    if values.get("do_center_crop") and values["crop_size"] is not None:
        sizing = replace(sizing, crop=_size(values["crop_size"], "crop_size"))
    pads = values.get("do_pad")
    if "do_pad" not in given:
        pads = values.get("pad_and_return_pixel_mask", pads)
    # With no size to reach, padding only evens out a batch.
    if pads and values.get("pad_size") is not None:
        sizing = replace(sizing, pad=_size(values["pad_size"], "pad_size"))
    if pads and values.get("size_divisor") is not None:
        sizing = replace(sizing, divisor=_edge(values["size_divisor"], "size_divisor"))
    return sizing


def _simplest(sizing: Sizing, by_edge: bool) -> ImageSteps:
    """Steps with no `sizing` wherever that gives the same pixels, since stored ids have none.

    Beside a `sizing`, the other fields say what is done if the model or a flag overrules it.
    """
    first, second = sizing.edges
    size = (first, second) if sizing.rule in ("exact", "within", "nearest") else (first, first)
    if crop := sizing.crop:
        margin = min(size) / min(crop) if first else 1.0
        resize: Resize = "stretch" if sizing.rule == "exact" else "crop"
        return ImageSteps(crop, resize, margin, sizing=sizing).at(crop)
    even = not any(edge % step for edge in size for step in (sizing.multiple, sizing.divisor))
    constant = sizing.rule == "exact" and even and sizing.pad in (None, size)
    return ImageSteps(
        sizing.pad or (size if first else None),
        "crop" if by_edge and sizing.rule != "exact" else "stretch",
        sizing=None if constant or sizing == Sizing("keep") else sizing,
    )


def _size(value: Any, key: str) -> Size:
    match value:
        case {"height": height, "width": width, **rest} if not any(rest.values()):
            return _edge(height, key), _edge(width, key)
        case [height, width]:
            return _edge(height, key), _edge(width, key)
    return _edge(value, key), _edge(value, key)


def _edge(value: Any, key: str = "size") -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= _MAX_EDGE:
        raise SizingError(key)
    return int(value)


def _floats(value: Any) -> tuple[float, ...]:
    return tuple(map(float, value if isinstance(value, list) else [value]))
