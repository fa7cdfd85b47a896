"""Boxes round the objects in a picture."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks import drawing
from quantize_cli.tasks.boxes.decoders import (
    DECODERS,
    SIGMOID_DETR,
    Decoder,
    in_pixels,
    layout_flags,
)
from quantize_cli.tasks.boxes.detector import MOST_CANDIDATES, Detections, Detector
from quantize_cli.tasks.boxes.finished import finished_layout
from quantize_cli.tasks.boxes.geometry import Boxes, suppressed
from quantize_cli.tasks.task import TaskSetup, wrong_outputs

_LEAST_SCORE = 0.01  # As YOLOX is scored. Fainter boxes take long to suppress.
_FLOOR_OF_QUERIES = 85.0
"""Where queries compete for an object, noise moves boxes between them, at no cost in score."""
_SOFTMAX_DETRS = tuple(f"{x}ForObjectDetection" for x in ("Detr", "Yolos", "TableTransformer"))
"""As whole names. Every later kind has a sigmoid for each class."""
_DETRS = (*_SOFTMAX_DETRS, *(f"{x}ForObjectDetection" for x in ("DetrV2", "DFine", "Deimv2")))
"""As endings of a name."""


class Detect(Detector):
    measure = "mAP against the float model's boxes"

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        layout = setup.decode or _declared_layout(setup, answer, feed)
        if callable(layout):
            self._decoder = _by_function(layout, tuple(answer))
        elif layout == "detr" and _has_sigmoids(setup, answer, feed):
            self._decoder = SIGMOID_DETR
        else:
            self._decoder = DECODERS[layout] if layout else finished_layout(answer)
        is_raw = not (layout or setup.selected) and DECODERS["yolox"].find(answer, feed)
        self.outputs = () if is_raw else self._decoder.find(answer, feed)
        if not self.outputs:
            flag = f"--decode {layout}" if layout else "--task detect without --decode"
            fitting = " or ".join(layout_flags(answer, feed))
            remedy = f"Try {fitting}." if fitting else "Give --decode FILE.py:NAME to read them."
            raise wrong_outputs(flag, self._decoder.expects, answer, remedy)
        self.detail = (
            "with your function" if callable(layout) else f"as {layout or 'finished'} boxes"
        )
        if layout in ("detr", "rtdetr"):
            self.floor = _FLOOR_OF_QUERIES
        self.read(answer, feed)

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        has_more = any(map(setup.ultralytics, ("pose", "segment", "obb")))
        ends = "it ends in NonMaxSuppression" if setup.suppressed and not has_more else None
        return setup.architecture(*_DETRS) or setup.ultralytics("detect") or ends

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        return "--task detect" if drawing.frame_of(feed) and self.setup.selected else None

    def detections(self, answer: Feed, feed: Feed) -> Detections:
        outputs = [answer[name] for name in self.outputs]
        with np.errstate(all="ignore"):
            boxes = self._decoder.decode(
                [y.astype(np.float32) if y.dtype == np.float16 else y for y in outputs], feed
            )
        usable = (boxes.scores > 0) & np.isfinite(boxes.corners).all(axis=1)
        boxes = boxes.where(usable).best_first().where(slice(MOST_CANDIDATES))
        clear = boxes.where(boxes.scores >= _LEAST_SCORE)
        if not self._decoder.overlapping:
            return Detections(clear, clear, boxes)
        return Detections(kept := suppressed(clear), clear, kept)


def _declared_layout(setup: TaskSetup, answer: Feed, feed: Feed) -> str | None:
    if setup.architecture(*_DETRS):
        return "detr"
    if setup.suppressed or not setup.ultralytics("detect"):
        return None
    return next((name for name in ("rtdetr", "yolov8") if DECODERS[name].find(answer, feed)), None)


def _has_sigmoids(setup: TaskSetup, answer: Feed, feed: Feed) -> bool:
    """With no config to tell: most queries find nothing, so that all their logits are negative."""
    if setup.architecture("ForObjectDetection"):
        return not any(name in _SOFTMAX_DETRS for name in setup.config["architectures"])
    names = DECODERS["detr"].find(answer, feed)
    logits = answer[names[0]][0] if names else np.zeros((1, 1))
    is_last = logits.argmax(axis=1) == logits.shape[1] - 1
    return bool(np.median(logits.max(axis=1)) < 0 and is_last.mean() < 0.5)


def _by_function(function: Callable[[Feed, Feed], Any], names: tuple[str, ...]) -> Decoder:
    def decode(outputs: list[Array], feed: Feed) -> Boxes:
        result = function(dict(zip(names, outputs, strict=True)), feed)
        try:
            corners, scores, classes = (np.asarray(part, np.float32) for part in result)
            plausible = not (classes % 1).any() and not (scores > 1.001).any()
            if plausible and corners.size == 4 * scores.size == 4 * classes.size:
                corners = in_pixels(corners.reshape(-1, 4), feed)
                return Boxes(corners, scores.ravel(), classes.ravel().astype(int))
        except (TypeError, ValueError):
            pass
        raise InputError(
            f"the --decode function returned {result!r:.60}. Return three arrays: the corners as "
            "n x 4, n scores from 0 to 1, and n whole class numbers."
        )

    return Decoder("", lambda *_: names, decode)


TASK = Detect
