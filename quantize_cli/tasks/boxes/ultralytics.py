"""Ultralytics' heads that give more than a box, read and scored as its validator does."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.boxes.decoders import grid_cells
from quantize_cli.tasks.boxes.detector import MOST_CANDIDATES, Detections, Detector
from quantize_cli.tasks.boxes.geometry import Boxes, from_centres, suppressed
from quantize_cli.tasks.boxes.precision import Objects, interpolated_precision, mean_over_classes
from quantize_cli.tasks.drawing import frame_of
from quantize_cli.tasks.task import TaskSetup, wrong_outputs

SAME_OBJECT_IOU = 0.7
_LEAST_SCORE = 0.001


class WithShapes(Detector):
    """The output is batch x (4 + classes + more) x cells or, with its own choice of boxes inside,
    batch x boxes x (4 + score + class + more).
    """

    unit = "objects"
    small_items = False
    expected_labels = "a folder of Ultralytics' .txt files that are named as the pictures are"
    theirs: ClassVar[str]
    """The task's name in their metadata."""
    finishes_corners: ClassVar[bool] = True
    """Whether a finished row has corners, and not a centre and a size."""

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed, more: int, what: str) -> None:
        """Each box has so many `more` values."""
        super().__init__(setup, answer, feed)
        self._more, frame = more, frame_of(feed)

        def is_raw(y: Array) -> bool:
            scores = y[:, 4:-more]
            is_grid = grid_cells(frame, y.shape[2]) is not None
            return bool(is_grid and scores.size and scores.min() >= 0 and scores.max() <= 1.001)

        def is_finished(y: Array) -> bool:
            return y.shape[2] == 6 + more and not (y[..., 5] % 1).any()

        tables = {name: y for name, y in answer.items() if y.ndim == 3 and y.dtype.kind == "f"}
        names = [name for name, y in tables.items() if more and (is_raw(y) or is_finished(y))]
        if not (names and frame):
            expected = f"Ultralytics' batch x (4 + classes + {what}) x cells"
            raise wrong_outputs(f"--task {self.name}", expected, answer)
        self.outputs, self._is_raw = (names[0],), is_raw(answer[names[0]])

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        return setup.ultralytics(cls.theirs)

    @abstractmethod
    def shaped(self, boxes: Boxes, answer: Feed, feed: Feed) -> Boxes:
        """With the shapes that their further values stand for."""

    def unique(self, boxes: Boxes, answer: Feed, feed: Feed) -> Boxes:
        return self.shaped(suppressed(boxes, SAME_OBJECT_IOU), answer, feed)

    def detections(self, answer: Feed, feed: Feed) -> Detections:
        table = answer[self.outputs[0]][0].astype(np.float32)
        rows = table.T if self._is_raw else table
        rows = rows[np.isfinite(rows).all(axis=1)]
        scores = rows[:, 4 : -self._more] if self._is_raw else rows[:, 4:5]
        places, columns = np.nonzero(scores > _LEAST_SCORE)
        best = np.argsort(-scores[places, columns], kind="stable")[:MOST_CANDIDATES]
        places, columns, rows = places[best], columns[best], rows[places[best]]
        has_corners = self.finishes_corners and not self._is_raw
        boxes = Boxes(
            rows[:, :4] if has_corners else from_centres(rows[:, :4]),
            scores[places, columns],
            columns if self._is_raw else rows[:, 5].astype(int),
            rows[:, -self._more :],
        )
        kept = (self.unique if self._is_raw else self.shaped)(boxes, answer, feed)
        return Detections(kept, boxes, kept, partial(self.shaped, answer=answer, feed=feed))

    def mean_precision(self, pictures: Sequence[Boxes], truths: Sequence[Objects]) -> float:
        return mean_over_classes(pictures, truths, self.overlaps, interpolated_precision)
