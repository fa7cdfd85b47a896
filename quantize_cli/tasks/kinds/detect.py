"""Boxes round the objects in a picture."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from quantize_cli.data.formats.annotations import Annotation, read_coco, read_yolo
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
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
from quantize_cli.tasks.boxes.precision import (
    IOUS,
    Objects,
    average_precision,
    match,
    mean_average_precision,
)
from quantize_cli.tasks.decisions import class_names
from quantize_cli.tasks.labels.find import members_of
from quantize_cli.tasks.labels.truth import by_file, files_in, items, landing_of, members
from quantize_cli.tasks.task import Tally, Task, TaskSetup, row_of_batch, wrong_outputs

_LEAST_SCORE = 0.01  # As YOLOX is scored. Fainter boxes take long to suppress.
_CONFIDENT = 0.25  # The float model's boxes from this score are the ones to be found again.
_FLOOR_OF_QUERIES = 85.0
"""Where queries compete for an object, noise moves boxes between them, at no cost in score."""
_MOST_CANDIDATES = 3000
_SCORE_BINS = 100  # Counts in bins add up over pictures, which the bootstrap needs.
_SOFTMAX_DETRS = tuple(f"{x}ForObjectDetection" for x in ("Detr", "Yolos", "TableTransformer"))
"""As whole names. Every later kind has a sigmoid for each class."""
_DETRS = (*_SOFTMAX_DETRS, *(f"{x}ForObjectDetection" for x in ("DetrV2", "DFine", "Deimv2")))
"""As endings of a name."""
_EXPECTED = "a COCO .json file, or a folder of YOLO .txt files that are named as the pictures are"
_USELESS = 0.05  # Even a small detector that knows its task scores several times this.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
"""COCO's 80 classes have these ids. YOLO counts them from 0, and DETR keeps the ids."""
_NO_OBJECTS = Annotation(np.zeros((0, 6)))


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
    floor = 96.5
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
        if layout in ("detr", "rtdetr"):
            self.floor = _FLOOR_OF_QUERIES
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

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """COCO's mAP, on boxes from COCO JSON or YOLO text that are mapped through the resize."""
        if (path := context.options.labels) is None:
            return None
        names: Mapping[int, str] = {}
        if is_coco := path.suffix.lower() == ".json":
            pictures, names = read_coco(path)
            known = by_file(pictures, pool, path, _EXPECTED)
        else:
            files = by_file(files_in(path, (".txt",), _EXPECTED), pool, path, _EXPECTED)
            known = {picture: read_yolo(file, context) for picture, file in files.items()}
        if lone := [member.where for member in members_of(pool) if member.file not in known]:
            if is_coco:
                raise InputError(
                    f"--labels {path}: has no image for {lone[0]}. Add it, or remove it."
                )
            context.notes.append(
                f"{len(lone)} picture(s) have no file in {path}, and so no objects."
            )
        used = {int(kind) for annotation in known.values() for kind in annotation.rows[:, 4]}
        if not used:
            raise InputError(f"--labels {path}: holds no box for any evaluation picture.")
        readings = _readings(sorted(used | names.keys()), names, class_names(self.setup))

        def metric(picks: Sequence[Pick]) -> Metric:
            def review(reference: Sequence[Feed]) -> Metric:
                objects = [_objects(known.get(x.file, _NO_OBJECTS), x) for x in members(picks)]
                truths = {
                    how: [
                        x._replace(classes=np.array([to.get(c, -1) for c in x.classes]))
                        for x in objects
                    ]
                    for how, to in readings.items()
                }
                boxes = [item.scored for item in items(self, reference, picks)]
                scores = {
                    how: mean_average_precision(boxes, truth) for how, truth in truths.items()
                }
                best = max(scores, key=scores.__getitem__)

                def score(answers: Sequence[Feed]) -> float:
                    found = [item.scored for item in items(self, answers, picks)]
                    return mean_average_precision(found, truths[best])

                note = f"The labels' classes were read {best}, which fits the float model's boxes."
                doubt = (
                    f"the float model itself has a mAP of only {scores[best]:.3f} on {path}. Check "
                    "--decode, the preprocessing, and that the labels use the model's classes."
                )
                if not scores[best] >= _USELESS:
                    return Metric("mAP", score, doubt=doubt)
                return Metric("mAP", score, note=None if best == next(iter(readings)) else note)

            return Metric("mAP", lambda answers: review(answers).score(answers), review=review)

        return Scoring(metric)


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


def _objects(annotation: Annotation, sample: Sample) -> Objects:
    landing, rows = landing_of(sample), annotation.rows
    scale = landing.scale if annotation.in_pixels else landing.scaled
    corners = rows[:, :4] * np.tile(scale[::-1], 2) + np.tile(landing.offset[::-1], 2)
    return Objects(corners, rows[:, 4].astype(int), rows[:, 5] > 0)


def _readings(
    ids: Sequence[int], names: Mapping[int, str], model_names: Mapping[int, str]
) -> dict[str, dict[int, int]]:
    """The ways in which a label's class may be the model's."""
    own = {name.casefold(): index for index, name in model_names.items()}
    return {
        "as they are": {kind: kind for kind in ids},
        "by their names": {k: own[x.casefold()] for k, x in names.items() if x.casefold() in own},
        "as counting from 1": {kind: kind - 1 for kind in ids},
        "as following a background class": {kind: kind + 1 for kind in ids},
        "as COCO's ids, for a model with 80 classes": {k: i for i, k in enumerate(_COCO_IDS)},
        "as COCO's 80 classes, for a model with its ids": dict(enumerate(_COCO_IDS)),
        "in the order of their ids": {kind: place for place, kind in enumerate(ids)},
    }


TASK = Detect
