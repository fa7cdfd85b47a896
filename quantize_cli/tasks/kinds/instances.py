"""A mask for each object."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.boxes.geometry import Boxes
from quantize_cli.tasks.boxes.precision import Objects
from quantize_cli.tasks.boxes.ultralytics import WithShapes
from quantize_cli.tasks.drawing import frame_of
from quantize_cli.tasks.task import TaskSetup

_BETWEEN = 64  # Points along each side.


class Instances(WithShapes):
    """A shape is a mask at the size of the model's prototypes, with eight pixels in a byte."""

    measure = "mAP against the float model's masks"
    theirs = "segment"

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        maps = [name for name, y in answer.items() if y.ndim == 4][:1]
        _, count, height, _ = answer[maps[0]].shape if maps else (0, 0, 1, 0)
        super().__init__(setup, answer, feed, count, "a weight for each of its prototype masks")
        self.outputs += tuple(maps)
        self._stride = round((frame_of(feed) or (0, 0))[0] / height)

    def shaped(self, boxes: Boxes, answer: Feed, feed: Feed) -> Boxes:
        prototypes = answer[self.outputs[1]][0].astype(np.float32)
        rows, columns = map(np.arange, prototypes.shape[1:])
        left, top, right, bottom = boxes.corners.T[..., None] / self._stride
        masks = np.tensordot(boxes.shapes, prototypes, 1) > 0
        masks &= ((top <= rows) & (rows < bottom))[:, :, None]
        masks &= ((left <= columns) & (columns < right))[:, None]
        return boxes._replace(shapes=np.packbits(masks, axis=-1))

    def labelled_shapes(self, points: Sequence[Array], frame: tuple[int, int]) -> Array:
        """A pixel is set if half of its middle is. Where masks overlap, the smaller one has it."""
        stride = self._stride
        masks, middle = [], slice((stride - 1) // 2, stride // 2 + 1)
        for outline in points:
            drawn = Image.new("1", frame[::-1])
            # Ultralytics fills in an outline's points before it rounds them down.
            dense = np.linspace(outline, np.roll(outline, -1, axis=0), _BETWEEN, axis=1)
            ImageDraw.Draw(drawn).polygon(dense.astype(int).ravel().tolist(), 1, 1)
            cells = np.asarray(drawn).reshape(-1, stride, frame[1] // stride, stride)
            masks.append(cells[:, middle, :, middle].mean(axis=(1, 3)) >= 0.5)
        taken = np.zeros_like(masks[0])
        for mask in sorted(masks, key=np.count_nonzero):
            mask[:], taken = mask & ~taken, taken | mask
        return np.packbits(masks, axis=-1)

    def overlaps(self, found: Boxes, truth: Objects) -> Array:
        """Two masks that are too small for any pixel agree as far as their boxes do."""
        ours, theirs = _areas(found.shapes), _areas(truth.shapes)
        shared = np.transpose([_areas(found.shapes & mask) for mask in truth.shapes])
        either = ours[:, None] + theirs - shared
        return np.asarray(np.where(either, shared / either.clip(1), super().overlaps(found, truth)))

    def draw(self, picture: Image.Image, one: Boxes, zoom: float, ink: str) -> None:
        super().draw(picture, one, zoom, ink)
        mask = Image.fromarray(np.unpackbits(one.shapes[0], axis=-1) * np.uint8(110))
        size = [round(edge * self._stride * zoom) for edge in mask.size]
        picture.paste(ink, mask=mask.resize((size[0], size[1])).crop((0, 0, *picture.size)))


def _areas(masks: Array) -> Array:
    return np.asarray(np.bitwise_count(masks).sum(axis=(1, 2), dtype=int))


TASK = Instances
