"""The layouts in which detectors give their boxes. Adding a layout adds a row."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.boxes.geometry import Boxes, from_centres
from quantize_cli.tasks.decisions import probabilities
from quantize_cli.tasks.drawing import frame_of

_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)
_MOST_QUERIES = 1000  # A grid of anchors has more rows.
_NORMALIZED = 2.0  # Coordinates that are all under this are shares of the picture, not pixels.


class Decoder(NamedTuple):
    expects: str
    find: Callable[[Feed, Feed], tuple[str, ...]]
    """The outputs that hold the boxes, given a sample's outputs and inputs. Empty if none do."""
    decode: Callable[[list[Array], Feed], Boxes]
    """From those outputs and the inputs, each for a batch of one picture."""
    overlapping: bool = True
    """Whether the boxes still need suppression."""


@functools.cache
def grid_cells(frame: tuple[int, int] | None, count: float) -> Array | None:
    """The column, row and stride of each cell, if some pyramid of grids has this many."""
    for strides in _STRIDES if frame else ():
        assert frame is not None
        sizes = [(-(-frame[0] // s), -(-frame[1] // s), s) for s in strides]
        if sum(high * wide for high, wide, _ in sizes) == count:
            cells = [(x, y, s) for high, wide, s in sizes for y, x in np.ndindex(high, wide)]
            return np.array(cells, np.float32)
    return None


def _first(answer: Feed, fits: Callable[[Array], bool]) -> tuple[str, ...]:
    tables = ((name, y) for name, y in answer.items() if y.ndim == 3 and y.dtype.kind == "f")
    return tuple(name for name, y in tables if y.size and fits(y))[:1]


def _are_scores(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1.001)


def _are_centres(boxes: Array) -> bool:
    """Unlike a cell's offsets, which are as often negative."""
    return bool(boxes[..., 2:].min() >= 0 and np.median(boxes[..., :2]) > 0.2)


def in_pixels(corners: Array, feed: Feed) -> Array:
    frame = frame_of(feed)
    if frame is None or np.abs(corners).max(initial=0) >= _NORMALIZED:
        return corners
    return np.asarray(corners * np.tile(frame[::-1], 2))


def _best_class(centres: Array, scores: Array, feed: Feed) -> Boxes:
    return Boxes(in_pixels(from_centres(centres), feed), scores.max(axis=1), scores.argmax(axis=1))


def _find_yolox(answer: Feed, feed: Feed) -> tuple[str, ...]:
    def fits(y: Array) -> bool:
        return grid_cells(frame_of(feed), y.shape[1]) is not None and _are_scores(y[..., 5:])

    return _first(answer, fits)


def _yolox(outputs: list[Array], feed: Feed) -> Boxes:
    rows = outputs[0][0]
    boxes, cells = rows[:, :4], grid_cells(frame_of(feed), len(rows))
    assert cells is not None
    if np.median(boxes[:, :2]) < _STRIDES[0][0]:  # Otherwise the export has decoded them.
        centres, sides = boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:].clip(max=20))
        boxes = np.hstack([centres, sides]) * cells[:, 2:]
    return _best_class(boxes, rows[:, 4:5] * rows[:, 5:], feed)


def _find_yolov5(answer: Feed, feed: Feed) -> tuple[str, ...]:
    def fits(y: Array) -> bool:
        return y.shape[1] > y.shape[2] > 5 and _are_scores(y[..., 4:]) and _are_centres(y[..., :4])

    return _first(answer, fits)


def _yolov5(outputs: list[Array], feed: Feed) -> Boxes:
    rows = outputs[0][0]
    return _best_class(rows[:, :4], rows[:, 4:5] * rows[:, 5:], feed)


def _find_yolov8(answer: Feed, feed: Feed) -> tuple[str, ...]:
    def fits(y: Array) -> bool:
        has_cells = y.shape[2] > y.shape[1] or grid_cells(frame_of(feed), y.shape[2]) is not None
        return has_cells and _are_scores(y[:, 4:]) and _are_centres(y[:, :4].swapaxes(1, 2))

    return _first(answer, fits)


def _yolov8(outputs: list[Array], feed: Feed) -> Boxes:
    rows = outputs[0][0].T
    return _best_class(rows[:, :4], rows[:, 4:], feed)


def _find_rtdetr(answer: Feed, feed: Feed) -> tuple[str, ...]:
    def fits(y: Array) -> bool:
        frame, queries = frame_of(feed), y.shape[1]
        is_grid = any(grid_cells(frame, queries / anchors) is not None for anchors in (1, 3))
        scores = y[..., :5] if _has_class_column(y[0]) else y
        return y.shape[2] > 4 and queries <= _MOST_QUERIES and not is_grid and _are_scores(scores)

    return _first(answer, fits)


def _has_class_column(rows: Array) -> bool:
    """Later releases of Ultralytics give the best score and its class, in place of all scores."""
    return rows.shape[1] == 6 and bool((rows[:, 5] == np.rint(rows[:, 5])).all())


def _rtdetr(outputs: list[Array], feed: Feed) -> Boxes:
    rows = outputs[0][0]
    if _has_class_column(rows):
        return Boxes(in_pixels(from_centres(rows[:, :4]), feed), rows[:, 4], rows[:, 5].astype(int))
    return _best_class(rows[:, :4], rows[:, 4:], feed)


def _find_detr(answer: Feed, feed: Feed) -> tuple[str, ...]:
    boxes = _first(answer, lambda y: y.shape[2] == 4 and _are_scores(y))
    others = {name: y for name, y in answer.items() if name not in boxes}
    logits = _first(others, lambda y: y.shape[:2] == answer[boxes[0]].shape[:2]) if boxes else ()
    return (*logits, *boxes) if logits else ()


def _detr(outputs: list[Array], feed: Feed) -> Boxes:
    """The last class is "no object"."""
    return _in_picture(outputs[1][0], probabilities(outputs[0][0], False)[:, :-1], feed)


def _sigmoid_detr(outputs: list[Array], feed: Feed) -> Boxes:
    """Each class has a sigmoid of its own."""
    return _in_picture(outputs[1][0], (1 + np.tanh(outputs[0][0] / 2)) / 2, feed)


def _in_picture(centres: Array, scores: Array, feed: Feed) -> Boxes:
    """The boxes are shares of what the pixel mask shows, or else of the whole input."""
    if (mask := feed.get("pixel_mask")) is not None:
        centres = centres * np.tile([mask.any(axis=axis).mean() for axis in (-2, -1)], 2)
    return _best_class(centres, scores, feed)


DECODERS: Mapping[str, Decoder] = {
    "yolox": Decoder(
        "batch x cells x (5 + classes), with a cell for each 8, 16 and 32 pixels",
        _find_yolox,
        _yolox,
    ),
    "yolov5": Decoder(
        "batch x anchors x (5 + classes), with centres and sizes before the scores",
        _find_yolov5,
        _yolov5,
    ),
    "yolov8": Decoder(
        "batch x (4 + classes) x cells, with centres and sizes before the scores",
        _find_yolov8,
        _yolov8,
    ),
    "rtdetr": Decoder(
        "batch x queries x (4 + classes), with centres, sizes and scores all from 0 to 1",
        _find_rtdetr,
        _rtdetr,
        overlapping=False,
    ),
    "detr": Decoder(
        "logits as batch x queries x classes, and boxes from 0 to 1 as batch x queries x 4",
        _find_detr,
        _detr,
        overlapping=False,
    ),
}
SIGMOID_DETR = DECODERS["detr"]._replace(decode=_sigmoid_detr)


def layout_flags(answer: Feed, feed: Feed) -> Iterator[str]:
    """For each layout that the outputs fit."""
    fitting = [name for name, row in DECODERS.items() if frame_of(feed) and row.find(answer, feed)]
    # The few rows of RT-DETR pass for YOLOv5's too, which has a column of objectness.
    return (f"--decode {name}" for name in (["rtdetr"] if "rtdetr" in fitting else fitting))
