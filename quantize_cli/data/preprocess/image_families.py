"""transformers' image processors: a row for each family, with its defaults and its own sizing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Resampling

from quantize_cli.data.preprocess.configs import Family
from quantize_cli.data.preprocess.image_steps import Sizing

Values = Mapping[str, Any]

_CONVNEXT_CROPS_BELOW = 384


class SizingError(Exception):
    """A geometry key cannot be followed. The argument is its name."""


def _as_given(sizing: Sizing, values: Values) -> Sizing:
    return sizing


@dataclass(frozen=True)
class ImageFamily(Family):
    adjust: Callable[[Sizing, Values], Sizing] = _as_given
    """From what `size` usually means to what it means here. Not called without `do_resize`."""


def _enlarged(edge: int, share: Any) -> int:
    if not (isinstance(share, int | float) and 0 < share <= edge):
        raise SizingError("crop_pct")
    return int(edge / share)


def _convnext(sizing: Sizing, values: Values) -> Sizing:
    edge = sizing.edges[0]
    if sizing.rule != "shortest" and sizing.edges != (edge, edge):
        raise SizingError("size")
    if sizing.crop not in (None, (edge, edge)):
        raise SizingError("crop_size")
    if edge >= _CONVNEXT_CROPS_BELOW:
        return replace(sizing, rule="exact", edges=(edge, edge))
    larger = _enlarged(edge, values["crop_pct"] or 224 / 256)
    return replace(sizing, rule="shortest", edges=(larger, 0), crop=(edge, edge))


def _poolformer(sizing: Sizing, values: Values) -> Sizing:
    if values["crop_pct"] is None:
        return sizing
    if sizing.rule not in ("shortest", "exact"):
        raise SizingError("size")
    first, second = (edge and _enlarged(edge, values["crop_pct"]) for edge in sizing.edges)
    if sizing.rule == "exact" and sizing.edges[0] != sizing.edges[1]:
        return replace(sizing, edges=(first, second))
    return replace(sizing, rule="shortest", edges=(first, 0))


def _levit(sizing: Sizing, values: Values) -> Sizing:
    if sizing.rule != "shortest":
        return sizing
    return replace(sizing, edges=(int(256 / 224 * sizing.edges[0]), 0))


def _sam(sizing: Sizing, values: Values) -> Sizing:
    edge = {"longest": sizing.edges[0], "shortest": sizing.edges[1]}.get(sizing.rule)
    if not edge:
        raise SizingError("size")
    return replace(sizing, rule="longest", edges=(edge, 0))


def _yolos(sizing: Sizing, values: Values) -> Sizing:
    return replace(sizing, multiple=16) if sizing.rule == "shortest" else sizing


def _dpt(sizing: Sizing, values: Values) -> Sizing:
    multiple = values["ensure_multiple_of"] or 1
    if sizing.rule != "exact":
        raise SizingError("size")
    if not isinstance(multiple, int) or multiple < 1:
        raise SizingError("ensure_multiple_of")
    rule = sizing.rule if not values["keep_aspect_ratio"] else "nearest"
    return replace(sizing, rule=rule, multiple=multiple)


def _one_tile(sizing: Sizing, values: Values) -> Sizing:
    """The whole picture, which is the last of its tiles where the processor splits it."""
    edge = values["max_image_size"].get("longest_edge")
    if not isinstance(edge, int):
        raise SizingError("max_image_size")
    return replace(sizing, rule="exact", edges=(edge, edge))


def _untyped(sizing: Sizing, values: Values) -> Sizing:
    if not values["crop_pct"]:
        return sizing
    if sizing.crop:  # ConvNeXt and PoolFormer mean different things by the pair.
        raise SizingError("crop_pct")
    return _convnext(sizing, values)


def _square(edge: int) -> dict[str, int]:
    return {"height": edge, "width": edge}


def _shortest(edge: int) -> Values:
    return {"size": {"shortest_edge": edge}, "default_to_square": False}


def _crop(edge: int, on: bool = True) -> Values:
    return {"do_center_crop": on, "crop_size": _square(edge)}


_SCALE = {
    "do_resize": True,
    "size": _square(224),
    "default_to_square": True,
    "resample": Resampling.BILINEAR,
    "do_convert_rgb": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
}
_HALVES = {**_SCALE, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {**_HALVES, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    **_HALVES,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CUBIC = {"resample": Resampling.BICUBIC}
_RGB = {"do_convert_rgb": True}
_MAY_CROP = {"do_center_crop": False, "crop_size": None}
_MAY_PAD = {"do_pad": False, "pad_size": None}
_DETR = {
    **_IMAGENET,
    **_MAY_PAD,
    "size": {"shortest_edge": 800, "longest_edge": 1333},
    "default_to_square": False,
    "max_size": 1333,
    "do_pad": True,
    "pad_and_return_pixel_mask": True,
}


def _row(
    classes: str,
    model_types: str,
    *parts: Values,
    adjust: Callable[[Sizing, Values], Sizing] = _as_given,
    **own: Any,
) -> ImageFamily:
    defaults = {key: value for part in (*parts, own) for key, value in part.items()}
    return ImageFamily(classes, model_types, defaults, adjust)


# fmt: off
IMAGE_FAMILIES = (
    _row("ViT", "vit vit_mae vit_msn swin swinv2", _HALVES, _MAY_CROP, _MAY_PAD),
    _row("DeiT", "deit", _HALVES, _CUBIC, _crop(224), _MAY_PAD, size=_square(256)),
    _row("Beit", "beit", _HALVES, _CUBIC, _crop(224, on=False)),
    _row("CLIP", "clip", _OPENAI, _CUBIC, _RGB, _shortest(224), _crop(224), _MAY_PAD),
    _row("Siglip", "siglip", _HALVES, _CUBIC, _RGB, _MAY_CROP, _MAY_PAD, default_to_square=False),
    _row("Bit", "bit dinov2", _OPENAI, _CUBIC, _RGB, _shortest(224), _crop(224), _MAY_PAD),
    _row("ConvNext", "convnext convnextv2 resnet regnet cvt", _HALVES, _CUBIC, _shortest(384),
         _MAY_CROP, crop_pct=224 / 256, adjust=_convnext),
    _row("MobileNetV1", "mobilenet_v1", _HALVES, _shortest(256), _crop(224), _MAY_PAD),
    _row("MobileNetV2", "mobilenet_v2", _HALVES, _shortest(256), _crop(224)),
    _row("MobileViT", "mobilevit mobilevitv2", _SCALE, _CUBIC, _shortest(224), _crop(256),
         do_flip_channel_order=True, do_flip_channels=True),
    _row("EfficientNet", "efficientnet", _HALVES, _CUBIC, _crop(289, on=False), size=_square(346),
         rescale_offset=False, include_top=True),
    _row("PoolFormer", "poolformer", _IMAGENET, _CUBIC, _shortest(224), _crop(224), _MAY_PAD,
         crop_pct=0.9, adjust=_poolformer),
    _row("Levit", "levit", _IMAGENET, _CUBIC, _shortest(224), _crop(224), _MAY_PAD, adjust=_levit),
    _row("Sam", "sam sam_hq", _IMAGENET, _RGB, _MAY_CROP, size={"longest_edge": 1024},
         do_pad=True, pad_size=_square(1024), adjust=_sam),
    _row("Detr ConditionalDetr DeformableDetr GroundingDino",
         "detr conditional_detr deformable_detr grounding-dino table-transformer", _DETR),
    _row("Yolos", "yolos", _DETR, adjust=_yolos),
    _row("RTDetr", "rt_detr", _IMAGENET, _MAY_PAD, size=_square(640), default_to_square=False,
         do_normalize=False),
    _row("Segformer", "segformer upernet", _IMAGENET, size=_square(512)),
    _row("DPT", "dpt depth_anything", _HALVES, _CUBIC, size=_square(384), keep_aspect_ratio=False,
         ensure_multiple_of=1, do_pad=False, size_divisor=None, adjust=_dpt),
    _row("Idefics3 SmolVLM", "idefics3 smolvlm", _HALVES, _RGB, resample=Resampling.LANCZOS,
         size={"longest_edge": 1456}, max_image_size={"longest_edge": 364}, do_pad=True,
         do_image_splitting=True, adjust=_one_tile),
    _row("Gemma3", "gemma3", _HALVES, _RGB),
)
# fmt: on


def untyped_family(values: Values) -> ImageFamily:
    """With no class to supply defaults, a step is on if its numbers are given."""
    crops = bool(values.get("do_center_crop", True) and values.get("crop_size"))
    steps = {"do_center_crop": crops, "do_normalize": "image_mean" in values}
    unset = dict.fromkeys(("size", "crop_size", "crop_pct", "image_mean", "image_std"))
    flips = {"do_flip_channel_order": False, "do_flip_channels": False}
    return _row(
        "", "", _SCALE, _MAY_PAD, steps, unset, flips, default_to_square=not crops, adjust=_untyped
    )
