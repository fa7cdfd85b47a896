"""Boxes round the objects in a picture."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import drawing
from quantize_cli.tasks.boxes.decoders import (
    DECODERS,
    SIGMOID_DETR,
    Decoder,
    in_pixels,
    layout_flags,
)
from quantize_cli.tasks.boxes.finished import finished_layout
from quantize_cli.tasks.boxes.geometry import Boxes, overlap, suppressed
from quantize_cli.tasks.boxes.precision import IOUS, Objects, average_precision, match
from quantize_cli.tasks.decisions import class_names
from quantize_cli.tasks.task import Tally, Task, TaskSetup, row_of_batch, wrong_outputs

_LEAST_SCORE = 0.01  # As YOLOX is scored. Fainter boxes take long to suppress.
_CONFIDENT = 0.25  # The float model's boxes from this score are the ones to be found again.
_MOST_CANDIDATES = 3000
_SCORE_BINS = 100  # Counts in bins add up over pictures, which the bootstrap needs.
_SOFTMAX_DETRS = tuple(f"{x}ForObjectDetection" for x in ("Detr", "Yolos", "TableTransformer"))
"""As whole names. Every later kind has a sigmoid for each class."""
_DETRS = (*_SOFTMAX_DETRS, *(f"{x}ForObjectDetection" for x in ("DetrV2", "DFine", "Deimv2")))
"""As endings of a name."""


class Detections(NamedTuple):
    kept: Boxes
    candidates: Boxes
    """Before suppression. All three come best first."""
    scored: Boxes
    """For COCO's mAP: the kept ones or, where none had to be suppressed, even the faintest."""

    @property
    def confident(self) -> Boxes:
        return self.kept.where(self.kept.scores >= _CONFIDENT)


class Detect(Task[Detections]):
    measure = "mAP against the float model's boxes"
    unit = "boxes"
    floor = 92.0
    fixed_shapes = False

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
        self.read(answer, feed)

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        ends = "it ends in NonMaxSuppression" if setup.suppressed else None
        return setup.architecture(*_DETRS) or setup.ultralytics("detect") or ends

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        return "--task detect" if drawing.frame_of(feed) and self.setup.selected else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Detections]:
        pictures = drawing.pictures_in(feed)
        rows = 1 if pictures is None else len(pictures)
        rows = rows if answer[self.outputs[0]].shape[:1] == (rows,) else 1
        return [
            self._read(*(row_of_batch(x, i, rows) for x in (answer, feed))) for i in range(rows)
        ]

    def _read(self, answer: Feed, feed: Feed) -> Detections:
        outputs = [answer[name] for name in self.outputs]
        with np.errstate(all="ignore"):
            boxes = self._decoder.decode(
                [y.astype(np.float32) if y.dtype == np.float16 else y for y in outputs], feed
            )
        usable = (boxes.scores > 0) & np.isfinite(boxes.corners).all(axis=1)
        boxes = boxes.where(usable).best_first().where(slice(_MOST_CANDIDATES))
        clear = boxes.where(boxes.scores >= _LEAST_SCORE)
        if not self._decoder.overlapping:
            return Detections(clear, clear, boxes)
        return Detections(kept := suppressed(clear), clear, kept)

    def tally(self, exact: Detections, found: Detections) -> Tally:
        wanted = exact.confident
        count = len(wanted.scores)
        truth = Objects(wanted.corners, wanted.classes, np.zeros(count, bool))
        places = ((1 - found.kept.scores.astype(float)) * _SCORE_BINS).clip(0, _SCORE_BINS - 1)
        in_bin = np.eye(_SCORE_BINS)[places.astype(int)]
        counts = np.stack(match(found.kept, truth)) @ in_bin
        loss = _distance(wanted, found.candidates) + _distance(found.confident, exact.candidates)
        return Tally(count, 0, loss, 2 * count or 1, counts)

    def share(self, total: Tally) -> float:
        """All classes share one curve, since a sample has too few boxes of most."""
        hits, misses = total.extra
        return average_precision(hits, misses, total.units)

    def panel(self, item: Detections, other: Detections, feed: Feed) -> Panel:
        boxes, names = item.confident, class_names(self.setup)
        height, width = drawing.frame_of(feed) or (1, 1)
        blank = Image.new("RGB", (width, height), "grey")
        picture = drawing.shown(feed, self.setup.bgr) or drawing.fitted(blank)
        rivals = other.confident
        hits, _ = match(boxes, Objects(rivals.corners, rivals.classes, rivals.scores < 0))
        alike, draw = hits[len(IOUS) // 2], ImageDraw.Draw(picture)
        for corners, score, kind, agreed in zip(*boxes, alike, strict=True):
            (left, top), (right, bottom) = np.sort(corners.reshape(2, 2), 0) * picture.width / width
            ink, label = "#30e060" if agreed else "#ff6a70", f"{names.get(kind, kind)}: {score:.0%}"
            draw.rectangle((left, top, right, bottom), outline=ink, width=2)
            place = max(left, 0), max(top - 12, 0)
            draw.rectangle(draw.textbbox(place, label, font_size=12), ink)
            draw.text(place, label, "black", font_size=12)
        caption = f"Boxes that score {_CONFIDENT} or more: {len(alike)}. Red: not on the other side"
        return Panel(caption, drawing.jpeg(picture))


def _distance(boxes: Boxes, others: Boxes) -> float:
    """Of each box from its nearest like. Unsuppressed boxes move smoothly, where kept ones jump."""
    apart = 1 - overlap(boxes.corners, others.corners)
    gaps = np.square(apart) + np.square(boxes.scores[:, None] - others.scores)
    gaps[boxes.classes[:, None] != others.classes] = np.inf
    return float(np.minimum(gaps.min(axis=1, initial=np.inf), np.square(boxes.scores)).sum())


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
