"""COCO's average precision, over IoUs from 0.5 to 0.95."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.tensors import Array
from quantize_cli.tasks.boxes.geometry import Boxes, overlap

IOUS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100  # In one picture, as COCO counts.


class Objects(NamedTuple):
    """What a picture really shows."""

    corners: Array
    classes: Array
    crowds: Array
    """True for a region in which a box counts neither for nor against."""
    shapes: Array = np.zeros(0)


def box_overlaps(found: Boxes, truth: Objects) -> Array:
    return overlap(found.corners, truth.corners, truth.crowds)


Overlaps = Callable[[Boxes, Objects], Array]
"""How well each one that was found fits each object, from 0 to 1."""


def match(found: Boxes, truth: Objects, overlaps: Overlaps = box_overlaps) -> tuple[Array, Array]:
    """Which boxes hit an object, and which are false, as [IoUs, boxes]. They come best first."""
    sizes = len(found.scores), len(truth.classes)
    shared = overlaps(found, truth) if all(sizes) else np.zeros(sizes)
    shared[found.classes[:, None] != truth.classes] = 0
    hits = np.zeros((len(IOUS), len(shared)), bool)
    free = np.tile(~truth.crowds, (len(IOUS), 1))
    for box in np.flatnonzero(shared.max(axis=1, initial=0) >= IOUS[0]):
        offers = shared[box] * free
        hits[:, box] = offers.max(axis=1) >= IOUS
        free[hits[:, box], offers.argmax(axis=1)[hits[:, box]]] = False
    in_crowd = shared[:, truth.crowds].max(axis=1, initial=0) >= IOUS[:, None]
    return hits, ~hits & ~in_crowd


def average_precision(hits: Array, misses: Array, objects: float) -> float:
    """From the counts at each score, as [IoUs, scores], with the best score first."""
    right, wrong = hits.cumsum(axis=1), misses.cumsum(axis=1)
    precision = np.pad(right / np.maximum(right + wrong, 1e-12), [(0, 0), (0, 1)])
    best_later = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    curves = zip(best_later, right / objects, strict=True)
    return float(np.mean([best[np.searchsorted(recall, _RECALLS)] for best, recall in curves]))


def mean_average_precision(pictures: Sequence[Boxes], truths: Sequence[Objects]) -> float:
    return mean_over_classes(list(map(_capped, pictures)), truths, box_overlaps, average_precision)


def mean_over_classes(
    pictures: Sequence[Boxes],
    truths: Sequence[Objects],
    overlaps: Overlaps,
    area: Callable[[Array, Array, float], float],
) -> float:
    """Over the classes that occur. NaN if none does."""
    matches = (match(*pair, overlaps) for pair in zip(pictures, truths, strict=True))
    hits, misses = map(np.hstack, zip(*matches, strict=True))
    scores, classes = map(np.concatenate, zip(*(x[1:3] for x in pictures), strict=True))
    order = np.argsort(-scores, kind="stable")
    real = np.concatenate([truth.classes[~truth.crowds] for truth in truths])
    found = [
        area(hits[:, own], misses[:, own], count)
        for kind, count in zip(*np.unique(real, return_counts=True), strict=True)
        for own in [order[classes[order] == kind]]
    ]
    return float(np.mean(found)) if found else np.nan


def interpolated_precision(hits: Array, misses: Array, objects: float) -> float:
    """Ultralytics joins the points of the curve by lines, where COCO takes steps."""
    right, wrong = hits.cumsum(axis=1), misses.cumsum(axis=1)
    areas = []
    for recall, precision in zip(right / objects, right / (right + wrong).clip(1), strict=True):
        best_later = np.maximum.accumulate([0, 0, *precision[::-1], 1])[::-1]
        curve = np.interp(_RECALLS, [0, *recall, recall.max(initial=0), 1], best_later)
        areas.append(np.trapezoid(curve, _RECALLS))
    return float(np.mean(areas))


def _capped(boxes: Boxes) -> Boxes:
    earlier = np.tril(boxes.classes[:, None] == boxes.classes, -1).sum(axis=1)
    return boxes.where(earlier < _MOST_OF_A_CLASS)
