"""How pictures are prepared, from the flags, a preset or a preprocessor_config.json."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.recipe.options import Resize
from quantize_cli.recipe.resolve import DataOptions
from quantize_cli.support.files import read_config, reading

CONFIG = "preprocessor_config.json"
_CONVNEXT_CROPS_BELOW = 384  # As in transformers' ConvNextImageProcessor.


@dataclass(frozen=True)
class ImageSteps:
    """Values become (pixel * scale - mean) / std, with mean and std in the model's order."""

    size: tuple[int, int] | None = None
    resize: Resize = "stretch"
    margin: float = 1.0
    """How much larger than `size` the picture is made before its centre is cut out."""
    resample: Resampling = Resampling.BILINEAR
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    gray: bool = False

    def __repr__(self) -> str:
        """Part of each sample's id, which statistics files store, so it must not change."""
        return f"Recipe({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __str__(self) -> str:
        colours = "grey" if self.gray else "BGR" if self.bgr else "RGB"
        mean, std = (",".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
        units = f"0-{255 * self.scale:.4g}"
        return f"{self.resize}, {colours}, pixels in {units}, mean {mean}, std {std}"


IMAGENET = ImageSteps(
    size=(224, 224),
    resize="crop",
    margin=256 / 224,
    scale=1 / 255,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)


def choose_steps(context: Context, where: Path, *, takes_floats: bool) -> ImageSteps:
    options = context.options
    base, origin = _starting_point(context)
    scaled_by_flags = bool(options.mean or options.std or options.pixel_range)
    if base is None and takes_floats and not scaled_by_flags:
        raise InputError(
            f"{where}: the model takes floats, and how it expects pixels to be scaled is not "
            "known. Give the preprocessing it was trained with. Likely ones: --preprocess imagenet "
            "(torchvision, timm); --pixel-range 1 --resize letterbox (YOLO); --mean 127.5 "
            f"--std 127.5 (TensorFlow); --pixel-range 255 (raw pixels); --preprocess {CONFIG}."
        )
    if scaled_by_flags and not takes_floats:
        raise InputError(
            f"{where}: the model takes integer pixels and scales them itself. "
            "Leave out --mean, --std and --pixel-range."
        )
    steps = _with_scaling(_with_geometry(base or ImageSteps(), options), options)
    if not takes_floats:
        steps = replace(steps, scale=1.0, mean=(0.0,), std=(1.0,))
    if 0 in steps.std:
        raise InputError(f"{where}: a std of 0 would divide by zero. Correct --std or {CONFIG}.")
    if (options.mean or options.std) and not options.pixel_range:
        context.notes.append(
            f"--mean and --std were assumed to be in 0-{255 * steps.scale:.4g} units; "
            "--pixel-range says otherwise."
        )
    if origin:
        context.notes.append(f"Image preprocessing is from {origin}.")
    return steps


def _starting_point(context: Context) -> tuple[ImageSteps | None, Path | None]:
    named = context.options.preprocess
    if named == "imagenet":
        return IMAGENET, None
    if named and not Path(named).exists():
        raise InputError(f"--preprocess {named}: no such file. Give imagenet or a JSON file.")
    path = Path(named) if named else context.beside_model(CONFIG)
    if path is None:
        return None, None
    config = read_config(path)
    with reading(path, "an image preprocessor's settings", ValueError, TypeError, ArithmeticError):
        return _from_config(config), path


def _with_geometry(steps: ImageSteps, options: DataOptions) -> ImageSteps:
    if options.resize and options.resize != steps.resize:
        steps = replace(steps, resize=options.resize, margin=1.0)
    if options.bgr and not steps.bgr:
        steps = replace(steps, bgr=True, mean=steps.mean[::-1], std=steps.std[::-1])
    return replace(steps, size=options.size or steps.size, gray=options.gray)


def _with_scaling(steps: ImageSteps, options: DataOptions) -> ImageSteps:
    given = (*(options.mean or ()), *(options.std or ()))
    if not given and not options.pixel_range:
        return steps
    top = options.pixel_range or (255 if max(map(abs, given)) > 1 else 1)
    # What a preset supplies is carried over into the units of the flags.
    factor = 1.0 if steps.std == (1.0,) else top / (255 * steps.scale)
    return replace(
        steps,
        scale=top / 255,
        mean=tuple(options.mean or (value * factor for value in steps.mean)),
        std=tuple(options.std or (value * factor for value in steps.std)),
    )


def _from_config(config: dict[str, Any]) -> ImageSteps:
    if not config.keys() & {"image_mean", "image_std", "do_rescale", "rescale_factor", "size"}:
        raise ValueError("it has none of size, rescale_factor, image_mean and image_std")
    rescale = config.get("do_rescale", True)
    steps = replace(
        _geometry_from_config(config),
        resample=Resampling(config.get("resample", Resampling.BILINEAR)),
        scale=float(config.get("rescale_factor", 1 / 255)) if rescale else 1.0,
        bgr=bool(config.get("do_flip_channel_order") or config.get("do_flip_channels")),
    )
    if not config.get("do_normalize", "image_mean" in config):
        return steps
    if config.get("image_mean") is None or config.get("image_std") is None:
        raise ValueError("do_normalize is set without image_mean and image_std")
    return replace(steps, mean=_floats(config["image_mean"]), std=_floats(config["image_std"]))


def _geometry_from_config(config: dict[str, Any]) -> ImageSteps:
    given = config.get("size")
    size = _size(given) if config.get("do_resize", True) else None
    crop = _size(config.get("crop_size")) if config.get("do_center_crop", True) else None
    by_edge = isinstance(given, dict) and "shortest_edge" in given
    if crop:
        resize: Resize = "crop" if by_edge or not isinstance(given, dict) else "stretch"
        return ImageSteps(crop, resize, min(size or crop) / min(crop))
    if size and config.get("crop_pct"):
        if min(size) >= _CONVNEXT_CROPS_BELOW:
            return ImageSteps(size)
        return ImageSteps(size, "crop", int(min(size) / config["crop_pct"]) / min(size))
    return ImageSteps(size, "crop" if by_edge else "stretch")


def _size(value: Any) -> tuple[int, int] | None:
    if isinstance(value, dict):
        edge = value.get("shortest_edge") or value.get("longest_edge")
        value = edge or [value.get("height"), value.get("width")]
    if value is None:
        return None
    height, width = map(int, value if isinstance(value, list) else [value, value])
    if min(height, width) < 1:
        raise ValueError(f"{height}x{width} is not a size")
    return height, width


def _floats(value: Any) -> tuple[float, ...]:
    return tuple(map(float, value if isinstance(value, list) else [value]))
