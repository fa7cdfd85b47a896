"""Small pictures for the HTML report."""

import colorsys
import io

import numpy as np
from PIL import Image

from quantize_cli.numerics.tensors import Array, Feed

_WIDTH = 520  # Half of the report's page.
_MOST_ZOOM = 4
_MOST_CHANNELS = 4  # A last axis this short holds colours, and not a row of pixels.


def pictures_in(feed: Feed) -> Array | None:
    """The first input that holds pictures, as batch x height x width x channels."""
    for values in feed.values():
        if not 3 <= values.ndim <= 5 or not values.size:
            continue
        batch = values.reshape(-1, *values.shape[-3:])
        if batch.shape[-1] > _MOST_CHANNELS or batch.shape[1] <= _MOST_CHANNELS:
            batch = batch.transpose(0, 2, 3, 1)
        has_channels = values.ndim > 3 or batch.shape[-1] == 3
        if has_channels and min(batch.shape[1:3]) > _MOST_CHANNELS:
            return batch
    return None


def frame_of(feed: Feed) -> tuple[int, int] | None:
    """The height and width of the picture that the model is fed."""
    pictures = pictures_in(feed)
    return None if pictures is None else (pictures.shape[1], pictures.shape[2])


def shown(feed: Feed, bgr: bool) -> Image.Image | None:
    """The model's input, with its normalization roughly undone."""
    if (pictures := pictures_in(feed)) is None:
        return None
    pixels = pictures[0, ..., : 3 if pictures.shape[-1] >= 3 else 1]
    pixels = np.nan_to_num(pixels[..., :: -1 if bgr else 1].astype(np.float32))
    low, high = pixels.min(), pixels.max()
    levels = (255 * (pixels - low) / (high - low or 1)).astype(np.uint8)
    return fitted(Image.fromarray(np.broadcast_to(levels, (*levels.shape[:2], 3)).copy()))


def fitted(image: Image.Image) -> Image.Image:
    zoom = min(_WIDTH / max(image.size), _MOST_ZOOM)
    return image.resize((max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)))


def colour(index: int) -> tuple[int, int, int]:
    red, green, blue = (round(255 * x) for x in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.75, 1))
    return red, green, blue


def jpeg(image: Image.Image | None) -> bytes:
    file = io.BytesIO()
    if image is not None:
        image.save(file, "JPEG", quality=85)
    return file.getvalue()
