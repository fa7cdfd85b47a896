import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from quantize_cli.tasks.boxes.geometry import Boxes, suppressed
from quantize_cli.tasks.boxes.precision import Objects, mean_average_precision


def scene(rng):
    count = rng.integers(0, 9)
    start = rng.uniform(0, 60, (count, 2))
    corners = np.hstack([start, start + rng.uniform(20, 50, (count, 2))])
    truth = Objects(corners, rng.integers(0, 3, count), rng.random(count) < 0.15)
    picks = rng.integers(0, count, rng.choice([0, 12, 400])) if count else np.zeros(0, int)
    classes = np.where(rng.random(len(picks)) < 0.8, truth.classes[picks], 3 * picks % 4)
    near = corners[picks] + rng.uniform(-5, 5, (len(picks), 4))
    return Boxes(near, rng.random(len(picks)), classes).best_first(), truth


def entry(number, corners, kind):
    left, top, right, bottom = map(float, corners)
    return {
        "image_id": number,
        "category_id": int(kind),
        "bbox": [left, top, right - left, bottom - top],
    }


@pytest.mark.parametrize("seed", range(4))
def test_mean_average_precision_is_pycocotools(seed):
    rng = np.random.default_rng(seed)
    found, truths = zip(*(scene(rng) for _ in range(20)), strict=True)
    objects = [
        entry(n, corners, kind) | {"iscrowd": int(crowd), "area": 1}
        for n, truth in enumerate(truths)
        for corners, kind, crowd in zip(*truth[:3], strict=True)
    ]
    boxes = [
        entry(n, corners, kind) | {"score": score}
        for n, picture in enumerate(found)
        for corners, score, kind in zip(*picture[:3], strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(20)],
        "categories": [{"id": n} for n in range(4)],
        "annotations": [x | {"id": n} for n, x in enumerate(objects, 1)],
    }
    coco.createIndex()
    scorer = COCOeval(coco, coco.loadRes(boxes), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert mean_average_precision(found, truths) == pytest.approx(scorer.stats[0], abs=1e-9)


def test_suppression_keeps_the_best_of_each_class():
    corners = np.array([[0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 10], [6, 0, 16, 10.0]])
    kept = suppressed(Boxes(corners, np.array([0.9, 0.8, 0.7, 0.6]), np.array([0, 0, 1, 0])))
    assert list(kept.scores) == [0.9, 0.7, 0.6]
