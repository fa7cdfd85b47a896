"""COCO's average precision, over IoUs from 0.5 to 0.95."""

from collections.abc import Sequence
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


def match(found: Boxes, truth: Objects) -> tuple[Array, Array]:
    """Which boxes hit an object, and which are false, as [IoUs, boxes]. They come best first."""
    shared = overlap(found.corners, truth.corners, truth.crowds)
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
    """The mean over the classes that occur. NaN if none does."""
    pictures = [_capped(boxes) for boxes in pictures]
    hits, misses = map(np.hstack, zip(*map(match, pictures, truths), strict=True))
    _, scores, classes = map(np.concatenate, zip(*pictures, strict=True))
    order = np.argsort(-scores, kind="stable")
    real = np.concatenate([truth.classes[~truth.crowds] for truth in truths])
    found = [
        average_precision(hits[:, own], misses[:, own], count)
        for kind, count in zip(*np.unique(real, return_counts=True), strict=True)
        for own in [order[classes[order] == kind]]
    ]
    return float(np.mean(found)) if found else np.nan


def _capped(boxes: Boxes) -> Boxes:
    earlier = np.tril(boxes.classes[:, None] == boxes.classes, -1).sum(axis=1)
    return boxes.where(earlier < _MOST_OF_A_CLASS)
