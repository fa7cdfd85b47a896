"""Keypoints for each object, such as the joints of a person."""

import re
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.boxes.geometry import Boxes
from quantize_cli.tasks.boxes.precision import Objects
from quantize_cli.tasks.boxes.ultralytics import WithShapes
from quantize_cli.tasks.task import TaskSetup

_PERSON = 17, 3
_SPREADS = np.array([26, *np.repeat([25, 35, 79, 72, 62, 107, 87, 89], 2)]) / 1000
"""How far COCO's annotators differ on each joint of a person, as a share of the person's size."""
_FILLED = 0.53  # Of a box, by the person in it.
_SEEN = 0.5


class Pose(WithShapes):
    """A shape is [keypoints, 3]: x, y, and how surely it is seen."""

    measure = "mAP against the float model's keypoints"
    theirs = "pose"

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        stated = tuple(map(int, re.findall(r"\d+", setup.metadata.get("kpt_shape", ""))))
        self.keypoints, self._values = stated if stated[1:] in ((2,), (3,)) else _PERSON
        is_person = (self.keypoints, self._values) == _PERSON
        self._spreads = _SPREADS if is_person else 1 / max(self.keypoints, 1)
        self.detail = f"with {self.keypoints} keypoints"
        super().__init__(setup, answer, feed, self.keypoints * self._values, "keypoints")

    def shaped(self, boxes: Boxes, answer: Feed, feed: Feed) -> Boxes:
        points = boxes.shapes.reshape(-1, self.keypoints, self._values)
        widths = (0, 0), (0, 0), (0, 3 - self._values)
        return boxes._replace(shapes=np.pad(points, widths, constant_values=1))

    def labelled_shapes(self, points: Sequence[Array], frame: tuple[int, int]) -> Array:
        return np.array(points)

    def as_truth(self, boxes: Boxes) -> Objects:
        """Where the float model is sure of no keypoint, all count."""
        points = boxes.shapes.copy()
        points[..., 2] += (points[..., 2] <= _SEEN).all(axis=1, keepdims=True)
        return super().as_truth(boxes._replace(shapes=points))

    def overlaps(self, found: Boxes, truth: Objects) -> Array:
        """COCO's similarity of keypoints, OKS."""
        areas = _FILLED * (truth.corners[:, 2:] - truth.corners[:, :2]).prod(axis=1).clip(1e-7)
        gaps = np.square(found.shapes[:, None, :, :2] - truth.shapes[..., :2]).sum(axis=-1)
        near = np.exp(-gaps / (8 * np.square(self._spreads) * areas[:, None]))
        seen = truth.shapes[..., 2] > _SEEN
        return np.asarray((near * seen).sum(axis=-1) / seen.sum(axis=-1).clip(1))

    def shape_loss(self, apart: Array) -> Array:
        return apart  # It grows as the square of a distance already.

    def draw(self, picture: Image.Image, one: Boxes, zoom: float, ink: str) -> None:
        super().draw(picture, one, zoom, ink)
        for x, y, _ in one.shapes[0][one.shapes[0, :, 2] > _SEEN] * zoom:
            ImageDraw.Draw(picture).circle((x, y), 3, ink)


TASK = Pose
