"""Boxes with scores and classes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.tensors import Array

_SAME_OBJECT_IOU = 0.65  # YOLOX's, and between those of YOLOv5 and YOLOv8.
MOST_KEPT = 300


class Boxes(NamedTuple):
    corners: Array
    """[n, 4]: left, top, right and bottom, in the pixels of the model's input."""
    scores: Array
    classes: Array
    shapes: Array = np.zeros(0)
    """If there is more to each than its box: its keypoints, its mask or its rotated corners."""

    def where(self, chosen: Array | slice | list[int]) -> Boxes:
        return Boxes(*(part[chosen] if len(part) else part for part in self))

    def best_first(self) -> Boxes:
        return self.where(np.argsort(-self.scores, kind="stable"))


def from_centres(boxes: Array) -> Array:
    """Corners, from each centre, width and height."""
    return np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


def overlap(first: Array, second: Array, crowds: Array | None = None) -> Array:
    """The IoU of each pair. With a crowd, it is the share of the first box that lies inside."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    sides = (np.minimum(first[:, None, 2:], second[:, 2:]) - low).clip(0)
    shared = sides[..., 0] * sides[..., 1]
    ours, theirs = ((x[:, 2:] - x[:, :2]).clip(0).prod(axis=1) for x in (first, second))
    either = ours[:, None] + theirs - shared
    either = either if crowds is None else np.where(crowds, ours[:, None], either)
    return np.asarray(shared / either.clip(1e-12))


def suppressed(boxes: Boxes, iou: float = _SAME_OBJECT_IOU) -> Boxes:
    """Non-maximum suppression within each class, of boxes that come best first."""
    alive, kept = np.ones(len(boxes.scores), bool), list[int]()
    while alive.any() and len(kept) < MOST_KEPT:
        best = int(alive.argmax())
        rivals = np.flatnonzero(alive & (boxes.classes == boxes.classes[best]))
        shared = overlap(boxes.corners[best : best + 1], boxes.corners[rivals])[0]
        alive[rivals[shared > iou]] = alive[best] = False
        kept.append(best)
    return boxes.where(kept)
