"""The layouts of detectors that end in their own suppression. Each gives corners."""

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.boxes.decoders import Decoder, in_pixels
from quantize_cli.tasks.boxes.geometry import Boxes

_CLASS_NAMES = ("label", "class")
_SCORE_NAMES = ("score", "conf", "prob")
_OTHER_NAMES = ("num", "count", "indices", "index", "raw_", "multiclass")


def _find(answer: Feed, feed: Feed) -> tuple[str, ...]:
    """A table, or else boxes and scores; then the classes, if they have an output of their own."""
    tables = [n for n, y in answer.items() if y.ndim in (2, 3) and 4 <= y.shape[-1] <= 7]
    for name in (name for name in tables if answer[name].dtype.kind == "f"):
        if _is_named(name, ("raw_", "multiclass")):
            continue
        table = answer[name]
        columns = [
            other
            for other, y in answer.items()
            if other != name
            and y.size * table.shape[-1] == table.size
            and not _is_named(other, _OTHER_NAMES)
        ]
        named = [other for other in columns if _is_named(other, _CLASS_NAMES)]
        scores = [other for other in columns if _is_named(other, _SCORE_NAMES)]
        unnamed = [other for other in columns if other not in (*named, *scores)]
        # Some exports give every output as floats, so classes are known by their values too.
        whole = [x for x in unnamed if answer[x].dtype.kind != "f" or _counts(answer[x])]
        classes, scores = [*named, *whole], [*scores, *(x for x in unnamed if x not in whole)]
        if table.shape[-1] == 4 and scores:
            return (name, scores[0], *classes[:1])
        if table.shape[-1] > 4 and _has_finished_rows(table.reshape(-1, table.shape[-1])):
            return (name, *classes[: table.shape[-1] == 5])
    return ()


def _is_named(name: str, words: tuple[str, ...]) -> bool:
    return any(word in name.lower() for word in words)


def _counts(values: Array) -> bool:
    return bool(values.max(initial=0) >= 1 and (values == np.rint(values)).all())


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


_FINISHED = Decoder(
    "finished boxes: rows of four corners, a score and a class, in one output or in three",
    _find,
    _decode,
    overlapping=False,
)


def _decode_rows_first(outputs: list[Array], feed: Feed) -> Boxes:
    return _decode([outputs[0][..., [1, 0, 3, 2]], *outputs[1:]], feed)


def finished_layout(answer: Feed) -> Decoder:
    """TensorFlow's Object Detection API gives top, left, bottom, right, and a count as a float."""
    count = next((y for name, y in answer.items() if name.startswith("num_detections")), None)
    is_theirs = any(name.startswith("detection_boxes") for name in answer)
    if is_theirs and (count is None or count.dtype.kind == "f"):
        return _FINISHED._replace(decode=_decode_rows_first)
    return _FINISHED
