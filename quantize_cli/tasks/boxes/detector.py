"""What the tasks share that find objects: their agreement, their panel and their mAP."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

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
from quantize_cli.tasks.boxes.geometry import Boxes, overlap
from quantize_cli.tasks.boxes.precision import (
    IOUS,
    Objects,
    average_precision,
    box_overlaps,
    match,
    mean_average_precision,
)
from quantize_cli.tasks.decisions import class_names
from quantize_cli.tasks.labels.find import members_of
from quantize_cli.tasks.labels.truth import by_file, files_in, items, landing_of, members
from quantize_cli.tasks.task import Tally, Task, row_of_batch

MOST_CANDIDATES = 3000
_CONFIDENT = 0.25  # The float model's boxes from this score are the ones to be found again.
_SCORE_BINS = 100  # Counts in bins add up over pictures, which the bootstrap needs.
_USELESS = 0.05  # Even a small detector that knows its task scores several times this.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
"""COCO's 80 classes have these ids. YOLO counts them from 0, and DETR keeps the ids."""
_NO_OBJECTS = Annotation(np.zeros((0, 6)))


class Detections(NamedTuple):
    kept: Boxes
    candidates: Boxes
    """Before suppression. All three come best first."""
    scored: Boxes
    """For the mAP: the kept ones or, where none had to be suppressed, even the faintest."""
    shaped: Callable[[Boxes], Boxes] | None = None
    """Gives candidates the shapes that the kept ones have."""

    @property
    def confident(self) -> Boxes:
        return self.kept.where(self.kept.scores >= _CONFIDENT)


class Detector(Task[Detections]):
    unit = "boxes"
    floor = 96.5
    fixed_shapes = False
    expected_labels: ClassVar[str] = (
        "a COCO .json file, or a folder of YOLO .txt files that are named as the pictures are"
    )
    keypoints = 0
    """How many each line of a label file has."""

    @abstractmethod
    def detections(self, answer: Feed, feed: Feed) -> Detections:
        """For a batch of one picture."""

    def overlaps(self, found: Boxes, truth: Objects) -> Array:
        return box_overlaps(found, truth)

    def as_truth(self, boxes: Boxes) -> Objects:
        return Objects(boxes.corners, boxes.classes, boxes.scores < 0, boxes.shapes)

    def labelled_shapes(self, points: Sequence[Array], frame: tuple[int, int]) -> Array:
        """From each object's points, in the pixels of the model's input."""
        return np.zeros(0)

    def mean_precision(self, pictures: Sequence[Boxes], truths: Sequence[Objects]) -> float:
        return mean_average_precision(pictures, truths)

    def draw(self, picture: Image.Image, one: Boxes, zoom: float, ink: str) -> None:
        corners = np.sort(one.corners.reshape(2, 2), 0) * zoom
        ImageDraw.Draw(picture).rectangle(corners.ravel().tolist(), outline=ink, width=2)

    def read(self, answer: Feed, feed: Feed) -> Sequence[Detections]:
        pictures = drawing.pictures_in(feed)
        rows = 1 if pictures is None else len(pictures)
        rows = rows if answer[self.outputs[0]].shape[:1] == (rows,) else 1
        return [
            self.detections(*(row_of_batch(x, i, rows) for x in (answer, feed)))
            for i in range(rows)
        ]

    def tally(self, exact: Detections, found: Detections) -> Tally:
        wanted = exact.confident
        count = len(wanted.scores)
        places = ((1 - found.kept.scores.astype(float)) * _SCORE_BINS).clip(0, _SCORE_BINS - 1)
        in_bin = np.eye(_SCORE_BINS)[places.astype(int)]
        counts = np.stack(match(found.kept, self.as_truth(wanted), self.overlaps)) @ in_bin
        loss = self._distance(wanted, found) + self._distance(found.confident, exact)
        return Tally(count, 0, loss, 2 * count or 1, counts)

    def _distance(self, boxes: Boxes, side: Detections) -> float:
        """Of each from its nearest like. Unsuppressed boxes move smoothly, where kept ones jump."""
        others = side.candidates
        apart = 1 - overlap(boxes.corners, others.corners)
        gaps = np.square(apart) + np.square(boxes.scores[:, None] - others.scores)
        gaps[boxes.classes[:, None] != others.classes] = np.inf
        least = gaps.min(axis=1, initial=np.inf)
        if side.shaped and gaps.size:
            nearest = side.shaped(others.where(gaps.argmin(axis=1)))
            least += self.shape_loss(1 - self.overlaps(nearest, self.as_truth(boxes)).diagonal())
        return float(np.minimum(least, np.square(boxes.scores)).sum())

    def shape_loss(self, apart: Array) -> Array:
        return np.asarray(np.square(apart))

    def share(self, total: Tally) -> float:
        """All classes share one curve, since a sample has too few boxes of most."""
        hits, misses = total.extra
        return average_precision(hits, misses, total.units)

    def panel(self, item: Detections, other: Detections, feed: Feed) -> Panel:
        boxes, names = item.confident, class_names(self.setup)
        height, width = drawing.frame_of(feed) or (1, 1)
        blank = Image.new("RGB", (width, height), "grey")
        picture = drawing.shown(feed, self.setup.bgr) or drawing.fitted(blank)
        hits, _ = match(boxes, self.as_truth(other.confident), self.overlaps)
        alike, draw, zoom = hits[len(IOUS) // 2], ImageDraw.Draw(picture), picture.width / width
        for index, (corners, score, kind, agreed) in enumerate(zip(*boxes[:3], alike, strict=True)):
            ink, label = "#30e060" if agreed else "#ff6a70", f"{names.get(kind, kind)}: {score:.0%}"
            self.draw(picture, boxes.where([index]), zoom, ink)
            left, top = corners.reshape(2, 2).min(axis=0) * zoom
            place = max(left, 0), max(top - 12, 0)
            draw.rectangle(draw.textbbox(place, label, font_size=12), ink)
            draw.text(place, label, "black", font_size=12)
        caption = f"Boxes that score {_CONFIDENT} or more: {len(alike)}. Red: not on the other side"
        return Panel(caption, drawing.jpeg(picture))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """The mAP, on labels that are mapped through the resize."""
        if (path := context.options.labels) is None:
            return None
        known, names = self._annotations(path, pool, context)
        used = {int(kind) for annotation in known.values() for kind in annotation.rows[:, 4]}
        if not used:
            raise InputError(f"--labels {path}: holds no box for any evaluation picture.")
        readings = _readings(sorted(used | names.keys()), names, class_names(self.setup))

        def metric(picks: Sequence[Pick]) -> Metric:
            def review(reference: Sequence[Feed]) -> Metric:
                objects = [self._objects(known.get(x.file, _NO_OBJECTS), x) for x in members(picks)]
                truths = {
                    how: [
                        x._replace(classes=np.array([to.get(c, -1) for c in x.classes]))
                        for x in objects
                    ]
                    for how, to in readings.items()
                }
                boxes = [item.scored for item in items(self, reference, picks)]
                scores = {how: self.mean_precision(boxes, truth) for how, truth in truths.items()}
                best = max(scores, key=scores.__getitem__)

                def score(answers: Sequence[Feed]) -> float:
                    found = [item.scored for item in items(self, answers, picks)]
                    return self.mean_precision(found, truths[best])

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

    def _annotations(
        self, path: Path, pool: Pool, context: Context
    ) -> tuple[Mapping[Path | None, Annotation], Mapping[int, str]]:
        """For each picture, and the names of their classes."""
        expected, names = self.expected_labels, dict[int, str]()
        if is_coco := path.suffix.lower() == ".json" and "COCO" in expected:
            pictures, names = read_coco(path)
            known = by_file(pictures, pool, path, expected)
        else:
            files = by_file(files_in(path, (".txt",), expected), pool, path, expected)
            known = {x: read_yolo(file, context, self.keypoints) for x, file in files.items()}
        if lone := [member.where for member in members_of(pool) if member.file not in known]:
            if is_coco:
                raise InputError(
                    f"--labels {path}: has no image for {lone[0]}. Add it, or remove it."
                )
            context.notes.append(
                f"{len(lone)} picture(s) have no file in {path}, and so no objects."
            )
        return known, names

    def _objects(self, annotation: Annotation, sample: Sample) -> Objects:
        landing, rows = landing_of(sample), annotation.rows
        scale = (landing.scale if annotation.in_pixels else landing.scaled)[::-1]
        corners = rows[:, :4] * np.tile(scale, 2) + np.tile(landing.offset[::-1], 2)
        points = [
            np.hstack([x[:, :2] * scale + landing.offset[::-1], x[:, 2:]])
            for x in annotation.points
        ]
        shapes = self.labelled_shapes(points, landing.frame) if points else np.zeros(0)
        return Objects(corners, rows[:, 4].astype(int), rows[:, 5] > 0, shapes)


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
