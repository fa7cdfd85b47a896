"""Boxes from COCO JSON or YOLO text, mapped through the resize, and COCO's mAP."""

from collections.abc import Mapping, Sequence

import numpy as np

from quantize_cli.data.formats.annotations import Annotation, read_coco, read_yolo
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.scoring.labels import members_of
from quantize_cli.data.scoring.truth import Scoring, by_file, files_in, items, landing_of, members
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed
from quantize_cli.tasks.boxes.precision import Objects, mean_average_precision
from quantize_cli.tasks.decisions import class_names
from quantize_cli.tasks.kinds.detect import Detect
from quantize_cli.tasks.task import Metric

_EXPECTED = "a COCO .json file, or a folder of YOLO .txt files that are named as the pictures are"
_USELESS = 0.05  # Even a small detector that knows its task scores several times this.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
"""COCO's 80 classes have these ids. YOLO counts them from 0, and DETR keeps the ids."""
_NO_OBJECTS = Annotation(np.zeros((0, 6)))


def scoring(pool: Pool, context: Context, task: Detect) -> Scoring | None:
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
            raise InputError(f"--labels {path}: has no image for {lone[0]}. Add it, or remove it.")
        context.notes.append(f"{len(lone)} picture(s) have no file in {path}, and so no objects.")
    used = {int(kind) for annotation in known.values() for kind in annotation.rows[:, 4]}
    if not used:
        raise InputError(f"--labels {path}: holds no box for any evaluation picture.")
    readings = _readings(sorted(used | names.keys()), names, class_names(task.setup))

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
            boxes = [item.scored for item in items(task, reference, picks)]
            scores = {how: mean_average_precision(boxes, truth) for how, truth in truths.items()}
            best = max(scores, key=scores.__getitem__)

            def score(answers: Sequence[Feed]) -> float:
                found = [item.scored for item in items(task, answers, picks)]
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
