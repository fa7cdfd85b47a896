"""The layouts of detectors that end in their own suppression. Each gives corners."""

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.boxes.decoders import Decoder, in_pixels
from quantize_cli.tasks.boxes.geometry import Boxes

_CLASS_NAMES = ("label", "class")
_COUNT_NAMES = ("num", "count")


def _find(answer: Feed, feed: Feed) -> tuple[str, ...]:
    """A table, or else boxes and scores; then the classes, if they have an output of their own."""
    tables = [n for n, y in answer.items() if y.ndim in (2, 3) and 4 <= y.shape[-1] <= 7]
    for name in (name for name in tables if answer[name].dtype.kind == "f"):
        table = answer[name]
        columns = [
            other
            for other, y in answer.items()
            if other != name
            and y.size * table.shape[-1] == table.size
            and not any(word in other.lower() for word in _COUNT_NAMES)
        ]
        named = [other for other in columns if any(w in other.lower() for w in _CLASS_NAMES)]
        classes = [*named, *(other for other in columns if answer[other].dtype.kind != "f")]
        scores = [other for other in columns if other not in classes]
        if table.shape[-1] == 4 and scores:
            return (name, scores[0], *classes[:1])
        if table.shape[-1] > 4 and _has_finished_rows(table.reshape(-1, table.shape[-1])):
            return (name, *classes[: table.shape[-1] == 5])
    return ()


def _has_finished_rows(rows: Array) -> bool:
    corners, scores, classes = _columns(rows)
    upright = (corners[:, 2:] >= corners[:, :2])[scores > 0].all()
    return bool(upright and scores.max(initial=0) <= 1.001 and (classes == np.rint(classes)).all())


def _columns(rows: Array) -> tuple[Array, Array, Array]:
    if rows.shape[1] == 7:  # YOLOv7's: the picture's number first, and the class before the score.
        return rows[:, 1:5], rows[:, 6], rows[:, 5]
    return rows[:, :4], rows[:, 4], rows[:, 5] if rows.shape[1] == 6 else np.zeros(len(rows))


def _decode(outputs: list[Array], feed: Feed) -> Boxes:
    table = outputs[0].reshape(-1, outputs[0].shape[-1])
    corners, scores, classes = _columns(np.column_stack([table, *map(np.ravel, outputs[1:])]))
    return Boxes(in_pixels(corners, feed), scores, np.nan_to_num(classes).astype(int))


FINISHED = Decoder(
    "finished boxes: rows of four corners, a score and a class, in one output or in three",
    _find,
    _decode,
    overlapping=False,
)
