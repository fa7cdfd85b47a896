"""Picture files. Size, layout and type come from the model's input."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from quantize_cli.data.preprocess.images import ImageSteps, choose_steps
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample, hash_text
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
_LETTERBOX_GREY = (114, 114, 114)  # As in Ultralytics and YOLOX.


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
        values = _prepare(_decode(path, steps), steps, layout.channels)
        arrays = {mask.name: np.ones(values.shape[:2], mask.dtype) for mask in masks}
        arrays[spec.name] = values.transpose(2, 0, 1) if layout.channels_first else values
        return conform(arrays, context.inputs, str(path))

    def digest(path: Path) -> str:
        with _opened(path, steps):
            return hash_text(hash_file(path), steps, layout, spec.name, spec.dtype.str)

    def sample(index: int) -> Sample:
        path = files[index]
        return Sample(str(path), lambda: feed(path), lambda: digest(path), file=path)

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
    if not {len(steps.mean), len(steps.std)} <= {1, layout.channels}:
        raise InputError(
            f"Input {show_inputs([spec])} has {layout.channels} channel(s), but the preprocessing "
            f"is: {steps}. Give --mean and --std one value, or one for each channel."
        )
    return replace(steps, size=size, gray=steps.gray or layout.channels == 1)


@contextlib.contextmanager
def _opened(path: Path, steps: ImageSteps) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    damage = (ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
    with reading(path, "an image", *damage), Image.open(path, formats=formats) as image:
        limit = MAX_PIXELS if steps.size else MAX_UNRESIZED_PIXELS
        if image.width * image.height > limit:
            remedy = "Shrink or remove it" if steps.size else "Give --size HxW to resize it"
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
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


def _to_8_bits(pixels: Array) -> Image.Image:
    """Pillow's own conversion would clip deep pictures to white."""
    top = 1 if pixels.dtype.kind == "f" else 65535
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise ValueError(f"its {pixels.dtype} pixels are not within 0 to {top}")
    return Image.fromarray(np.rint(pixels * (255 / top)).astype(np.uint8))


def _prepare(image: Image.Image, steps: ImageSteps, channels: int) -> Array:
    """Height x width x channels."""
    # A grey file is its own luma: converting it would round some levels down.
    luma_mode = "RGB" if image.mode == "L" else "YCbCr"
    image = image.convert("RGB")
    if steps.size:
        image = _resize(image, steps, *steps.size)
    pixels = np.asarray(image.convert(luma_mode) if steps.gray else image)
    pixels = pixels[..., :1].repeat(channels, axis=2) if steps.gray else pixels
    values = (pixels[..., ::-1] if steps.bgr else pixels).astype(np.float32)
    values /= np.float32(1 / steps.scale)
    values -= np.array(steps.mean, np.float32)
    values /= np.array(steps.std, np.float32)
    if steps.size and steps.resize == "pad":
        return np.pad(values, ((0, 0), (0, steps.size[1] - image.width), (0, 0)))
    return values


def _resize(image: Image.Image, steps: ImageSteps, height: int, width: int) -> Image.Image:
    if steps.resize == "letterbox":
        zoom = min(width / image.width, height / image.height)
        inner = max(1, round(image.width * zoom)), max(1, round(image.height * zoom))
        canvas = Image.new("RGB", (width, height), _LETTERBOX_GREY)
        corner = (width - inner[0]) // 2, (height - inner[1]) // 2
        canvas.paste(image.resize(inner, steps.resample), corner)
        return canvas
    if steps.resize == "pad":
        natural = -(-height * image.width // image.height)
        return image.resize((min(width, natural), height), steps.resample)
    wide, high = round(width * steps.margin), round(height * steps.margin)
    if steps.resize == "crop":
        wide, high = (
            max(wide, high * image.width // image.height),
            max(high, wide * image.height // image.width),
        )
    left, top = (wide - width) // 2, (high - height) // 2
    box = left, top, left + width, top + height
    if wide * high > MAX_PIXELS:  # A thin strip: enlarge only the part that is kept.
        x0, y0, x1, y1 = (edge * image.width / wide for edge in box)
        inside = x0, y0, min(x1, image.width), min(y1, image.height)
        return image.resize((width, height), steps.resample, inside)
    return image.resize((wide, high), steps.resample).crop(box)


READER = Reader("image", SUFFIXES, read)
