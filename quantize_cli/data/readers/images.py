"""Picture files. Size, layout and type come from the model's input."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from quantize_cli.data.preprocess.geometry import Landing, land
from quantize_cli.data.preprocess.image_steps import ImageSteps, Sizing
from quantize_cli.data.preprocess.images import choose_steps
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.sample_ids import picture_id
from quantize_cli.data.shaping.conform import conform, fixed_size, show_inputs, show_shape
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.files import hash_file, reading
from quantize_cli.support.lazy import Lazy

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm"),
)
MAX_PIXELS = 80_000_000
MAX_UNRESIZED_PIXELS = 1024 * 1024

# Named, so that a disguised file never reaches a decoder that starts another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")


@dataclass(frozen=True)
class _Layout:
    channels: int
    channels_first: bool
    height: int | None
    width: int | None


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    folder = files[0].parent
    spec, *masks = _image_inputs(context.inputs, folder)
    layout = _layout(spec, folder, context.options.gray)
    steps = choose_steps(context, folder, takes_floats=spec.dtype.kind not in "iu")
    steps = _fit_steps(steps, layout, spec, context)
    context.notes.append(f"Images: {steps}.")

    def feed(path: Path) -> Feed:
        image = _decode(path, steps)
        landing = land((image.height, image.width), steps)
        _check_landing(landing, steps, path)
        values = _prepare(image, landing, steps, layout.channels)
        arrays = {mask.name: _pixel_mask(mask, landing, steps) for mask in masks}
        arrays[spec.name] = values.transpose(2, 0, 1) if layout.channels_first else values
        return conform(arrays, context.inputs, str(path))

    def digest(path: Path) -> str:
        with _opened(path, steps) as image:
            whitened = steps.on_white and _is_transparent(image)
            return picture_id(hash_file(path), steps, layout, spec, whitened=whitened)

    def landing(path: Path) -> Landing:
        image = _decode(path, steps)
        return land((image.height, image.width), steps)

    def sample(index: int) -> Sample:
        path = files[index]
        return Sample(
            str(path), lambda: feed(path), lambda: digest(path), path, landing=lambda: landing(path)
        )

    return Lazy(len(files), sample)


def _image_inputs(inputs: Sequence[TensorSpec], folder: Path) -> list[TensorSpec]:
    """The picture's input, then any pixel mask."""
    masks = [spec for spec in inputs if spec.name == "pixel_mask"]
    others = [spec for spec in inputs if spec.name != "pixel_mask"]
    if len(others) != 1:
        raise InputError(
            f"{folder}: images fill one input, but the model takes {show_inputs(inputs)}. "
            "Give --data INPUT=PATH for each input, or --data FILE.py:function."
        )
    return others + masks


def _layout(spec: TensorSpec, folder: Path, gray: bool) -> _Layout:
    if spec.shape is None or len(spec.shape) in (3, 4):
        first, middle, last = (fixed_size(spec, axis) for axis in (-3, -2, -1))
        if first in (1, 3) and last != 3:
            return _Layout(first, True, middle, last)
        if last in (1, 3):
            return _Layout(last, False, first, middle)
        if first is None:
            plain = gray or len(spec.shape or "NCHW") == 3  # Batch x height x width
            return _Layout(1 if plain else 3, True, middle, last)
    raise InputError(
        f"{folder}: holds images, but input {show_inputs([spec])} is not a picture with 1 or 3 "
        "channels. Give prepared .npy arrays, or --data FILE.py:function."
    )


def _fit_steps(
    steps: ImageSteps, layout: _Layout, spec: TensorSpec, context: Context
) -> ImageSteps:
    if not {len(steps.mean), len(steps.std)} <= {1, layout.channels}:
        raise InputError(
            f"Input {show_inputs([spec])} has {layout.channels} channel(s), but the preprocessing "
            f"is: {steps}. Give --mean and --std one value, or one for each channel."
        )
    steps = replace(steps, gray=steps.gray or layout.channels == 1)
    if not (layout.width or context.options.size):
        if layout.height and steps.resize == "pad":
            return replace(steps, size=None, sizing=Sizing("height", (layout.height, 0)))
        sizing = steps.sizing
        if sizing and not (layout.height or sizing.crop or sizing.pad):
            return replace(steps, size=None)
    height, width = steps.size or (None, None)
    height, width = layout.height or height, layout.width or width
    size = (height, width) if height and width else None
    if context.options.size not in (None, size) or (size is None and (height or width)):
        raise InputError(
            f"Input {show_inputs([spec])} needs a --size HxW that agrees with its fixed sizes."
        )
    if size and math.prod(size) > MAX_PIXELS:
        raise InputError(f"Size {show_shape(size)} is over {MAX_PIXELS:,} pixels. Lower --size.")
    if size is None and context.options.resize:
        raise InputError(f"--resize needs --size HxW, since {show_inputs([spec])} fixes none.")
    return steps.at(size)


def _check_landing(landing: Landing, steps: ImageSteps, path: Path) -> None:
    if math.prod(landing.frame) > MAX_PIXELS:
        raise InputError(
            f"{path}: would become {show_shape(landing.frame)}, which is over {MAX_PIXELS:,} "
            "pixels. Remove it, or give --size HxW."
        )
    overflows = landing.scaled[0] > landing.frame[0] or landing.scaled[1] > landing.frame[1]
    if overflows and landing.fill is None:
        raise InputError(
            f"{path}: at {show_shape(landing.scaled)} it does not fit the pad_size of "
            f"{show_shape(landing.frame)}. Give --resize, or use --data FILE.py:function."
        )


def _pixel_mask(spec: TensorSpec, landing: Landing, steps: ImageSteps) -> Array:
    """Zero where a processor pads. The model scales it, so a fixed size may be any size."""
    mask = np.full(landing.frame, not (steps.sizing and steps.sizing.pad), spec.dtype)
    mask[landing.covered] = 1
    for axis in (-2, -1):
        if wanted := fixed_size(spec, axis):
            mask = mask.take(np.arange(wanted) * mask.shape[axis] // wanted, axis)
    return mask


@contextlib.contextmanager
def _opened(path: Path, steps: ImageSteps) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    damage = (ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
    with reading(path, "an image", *damage), Image.open(path, formats=formats) as image:
        resized = steps.size or (steps.sizing and steps.sizing.rule != "keep")
        limit = MAX_PIXELS if resized else MAX_UNRESIZED_PIXELS
        if image.width * image.height > limit:
            remedy = "Shrink or remove it" if resized else "Give --size HxW to resize it"
            raise InputError(
                f"{path}: {image.height}x{image.width} is over {limit:,} pixels. {remedy}."
            )
        yield image


def _decode(path: Path, steps: ImageSteps) -> Image.Image:
    """In mode L for a grey file, and otherwise RGB."""
    with _opened(path, steps) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return _to_8_bits(np.asarray(image))
        if steps.on_white and _is_transparent(image):
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


def _is_transparent(image: Image.Image) -> bool:
    if not image.has_transparency_data or image.mode.startswith(("I", "F")):
        return False
    return bool(np.asarray(image.convert("RGBA").getchannel("A")).min() < 255)


def _to_8_bits(pixels: Array) -> Image.Image:
    """Pillow's own conversion would clip deep pictures to white."""
    top = 1 if pixels.dtype.kind == "f" else 65535
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise ValueError(f"its {pixels.dtype} pixels are not within 0 to {top}")
    return Image.fromarray(np.rint(pixels * (255 / top)).astype(np.uint8))


def _prepare(image: Image.Image, landing: Landing, steps: ImageSteps, channels: int) -> Array:
    """Height x width x channels."""
    # A grey file is its own luma: converting it would round some levels down.
    luma_mode = "RGB" if image.mode == "L" else "YCbCr"
    image = _draw(image.convert("RGB"), landing, steps.resample)
    pixels = np.asarray(image.convert(luma_mode) if steps.gray else image)
    pixels = pixels[..., :1].repeat(channels, axis=2) if steps.gray else pixels
    values = (pixels[..., ::-1] if steps.bgr else pixels).astype(np.float32)
    values /= np.float32(1 / steps.scale)
    values -= np.array(steps.mean, np.float32)
    values /= np.array(steps.std, np.float32)
    if landing.fill is None and landing.scaled != landing.frame:
        padded = np.zeros_like(values)
        padded[landing.covered] = values[landing.covered]
        return padded
    return values


def _draw(image: Image.Image, landing: Landing, resample: Image.Resampling) -> Image.Image:
    (high, wide), (top, left) = landing.scaled, landing.offset
    if high * wide > MAX_PIXELS:  # A thin strip: enlarge only the part that is kept.
        rows, columns = landing.covered
        box = columns.start - left, rows.start - top, columns.stop - left, rows.stop - top
        x0, y0, x1, y1 = (edge * image.width / wide for edge in box)
        inside = x0, min(y0, image.height), min(x1, image.width), min(y1, image.height)
        image = image.resize((box[2] - box[0], box[3] - box[1]), resample, inside)
        top, left = rows.start, columns.start
    else:
        image = image.resize((wide, high), resample)
    canvas = Image.new("RGB", landing.frame[::-1], (landing.fill or 0,) * 3)
    canvas.paste(image, (left, top))
    return canvas


READER = Reader("image", SUFFIXES, read)
