"""Rotated boxes, such as those of ships and vehicles seen from above."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.boxes.geometry import MOST_KEPT, Boxes
from quantize_cli.tasks.boxes.precision import Objects
from quantize_cli.tasks.boxes.ultralytics import SAME_OBJECT_IOU, WithShapes
from quantize_cli.tasks.task import TaskSetup

_AROUND = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
_TINY = 1e-7


class Oriented(WithShapes):
    """A shape is the four corners."""

    measure = "mAP against the float model's rotated boxes"
    theirs = "obb"
    finishes_corners = False

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed, 1, "an angle")

    def shaped(self, boxes: Boxes, answer: Feed, feed: Feed) -> Boxes:
        low, high = boxes.corners[:, None, :2], boxes.corners[:, None, 2:]
        turned = (_AROUND * (high - low)) @ [1, 1j] * np.exp(1j * boxes.shapes)
        return boxes._replace(shapes=(low + high) / 2 + np.stack([turned.real, turned.imag], -1))

    def unique(self, boxes: Boxes, answer: Feed, feed: Feed) -> Boxes:
        """Any better box of its class removes one, even if that box is removed itself."""
        boxes, alone = self.shaped(boxes, answer, feed), np.ones(len(boxes.scores), bool)
        for kind in np.unique(boxes.classes):
            own = boxes.shapes[places := np.flatnonzero(boxes.classes == kind)]
            alone[places] = ~np.triu(_likeness(own, own) > SAME_OBJECT_IOU, 1).any(axis=0)
        return boxes.where(np.flatnonzero(alone)[:MOST_KEPT])

    def labelled_shapes(self, points: Sequence[Array], frame: tuple[int, int]) -> Array:
        if odd := [len(x) for x in points if len(x) != len(_AROUND)]:
            raise InputError(f"--labels: a line has {odd[0]} points. Give each box's four corners.")
        return np.array(points)

    def overlaps(self, found: Boxes, truth: Objects) -> Array:
        return _likeness(found.shapes, truth.shapes)

    def draw(self, picture: Image.Image, one: Boxes, zoom: float, ink: str) -> None:
        ImageDraw.Draw(picture).polygon((one.shapes * zoom).ravel().tolist(), outline=ink, width=2)


def _likeness(first: Array, second: Array) -> Array:
    """ProbIoU: one less the Hellinger distance of two Gaussians, each with its box's moments."""
    ours, theirs = _moments(first)[:, :, None], _moments(second)[:, None]
    (dx, dy), (xx, yy, xy) = ours[:2] - theirs[:2], ours[2:] + theirs[2:]
    joint = xx * yy - xy**2 + _TINY
    apart = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / joint / 4
    sizes = [np.sqrt((a * b - c**2).clip(_TINY)) for a, b, c in (ours[2:], theirs[2:])]
    shared = np.exp(-apart) * np.sqrt(4 * sizes[0] * sizes[1] / joint.clip(_TINY))
    return np.asarray(1 - np.sqrt((1 - shared).clip(0)))


def _moments(corners: Array) -> Array:
    """Its centre, and the covariance of its area, which is a third of that of its corners."""
    centres = corners.mean(axis=1, dtype=float)
    x, y = np.moveaxis(corners - centres[:, None], -1, 0)
    return np.vstack([centres.T, np.mean([x * x, y * y, x * y], axis=-1) / 3])


TASK = Oriented
