"""How pictures are prepared, from the flags, a preset or a Hugging Face processor's settings."""

import re
from dataclasses import replace
from pathlib import Path

from quantize_cli.data.idle_options import PICTURE_OPTIONS
from quantize_cli.data.preprocess.configs import CONFIG, find_config
from quantize_cli.data.preprocess.image_config import steps_from
from quantize_cli.data.preprocess.image_steps import ImageSteps
from quantize_cli.data.preprocess.timm_config import timm_steps
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.recipe.options import Resize
from quantize_cli.recipe.resolve import DataOptions
from quantize_cli.support.files import read_config

SECTIONS = ("image_processor", "feature_extractor")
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
    context.used.update(PICTURE_OPTIONS)
    scaled_by_flags = bool(options.mean or options.std or options.pixel_range)
    base, origin = _starting_point(context, scaled=scaled_by_flags or not takes_floats)
    if base is None and takes_floats and not scaled_by_flags:
        raise InputError(
            f"{where}: the model takes floats, and how it expects pixels to be scaled is not "
            "known. Give the preprocessing it was trained with. Likely ones: --preprocess imagenet "
            "(torchvision); --pixel-range 1 --resize letterbox (YOLO); --mean 127.5 "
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


def _starting_point(context: Context, *, scaled: bool) -> tuple[ImageSteps | None, object]:
    named = context.options.preprocess
    if named == "imagenet":
        return IMAGENET, None
    if named and not Path(named).exists():
        raise InputError(f"--preprocess {named}: no such file. Give imagenet or a JSON file.")
    config = find_config(context, SECTIONS)
    path = config.path if config else context.beside_model("config.json")
    if path and (timm := timm_steps(path, config.values if config else read_config(path))):
        return timm, path
    if config is None:
        theirs = _ultralytics(context)
        return theirs, theirs and "its Ultralytics metadata"
    steps, passed = steps_from(config, resized=bool(context.options.resize), scaled=scaled)
    if passed:
        context.notes.append(f"The flags take the place of {config.show(passed)}.")
    return steps, config.path


def _ultralytics(context: Context) -> ImageSteps | None:
    stated = context.metadata
    if "ultralytics" not in stated.get("author", "").lower():
        return None
    edges = [int(edge) for edge in re.findall(r"\d+", stated.get("imgsz", ""))]
    is_stretched = "RTDETR" in stated.get("head", "") or "RT-DETR" in stated.get("description", "")
    resize: Resize = "stretch" if is_stretched else "letterbox"
    size = (edges[0], edges[-1]) if edges else None
    return ImageSteps(size, "crop" if stated.get("task") == "classify" else resize, scale=1 / 255)


def _with_geometry(steps: ImageSteps, options: DataOptions) -> ImageSteps:
    if options.resize:
        steps = replace(steps, sizing=None)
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
