"""One object, written in every layout: class 1 with a score of 0.9, at (20, 8) to (36, 40)."""

import numpy as np
import pytest

from quantize_cli import InputError
from quantize_cli.recipe.task_names import LAYOUTS
from quantize_cli.tasks.boxes.decoders import DECODERS, layout_flags
from tests.tasks.support import agreement, judge_of

FEED = {"x": np.zeros((1, 3, 64, 96), np.float32)}
CORNERS, CENTRE = [20, 8, 36, 40], [28, 24, 16, 32]
CELLS = 8 * 12 + 4 * 6 + 2 * 3


def table(rows, usual, index, row):
    values = np.tile(np.array(usual, np.float32), (1, rows, 1))
    values[0, index] = row
    return values


def floats(*values):
    return np.array(values, np.float32)


YOLOX = table(CELLS, [0.1, -0.1, -1, 1, 0, 0, 0], 96 + 7, [0.75, 0.5, 0, np.log(2), 1, 0, 0.9])
YOLOV5 = table(3 * CELLS, [30, 30, 5, 5, 0, 0, 0], 3, [*CENTRE, 0.9, 0.2, 1])
YOLOV8 = table(CELLS, [30, 30, 5, 5, 0, 0], 3, [*CENTRE, 0.2, 0.9]).swapaxes(1, 2)
DETR = {
    "logits": table(5, [0, 0, 20], 2, np.log([0.04, 0.9, 0.06])),
    "pred_boxes": table(5, [0.5] * 4, 2, np.divide(CENTRE, [96, 64] * 2)),
}
RT_DETR = DETR | {"logits": table(5, [-9, -9], 2, [-9, np.log(9)])}
SHARES = np.divide(CENTRE, [96, 64] * 2)
ULTRALYTICS = {"metadata": {"author": "Ultralytics", "task": "detect"}}
QUERIES = table(300, [0.5] * 4 + [0] * 80, 3, [*SHARES, 0.2, 0.9, *[0] * 78])
FINISHED = [
    {
        "detection_anchor_indices": floats([1917, 3]),
        "detection_boxes": floats([8 / 64, 20 / 96, 40 / 64, 36 / 96], [0] * 4)[None],
        "detection_classes": floats([1, 1]),
        "detection_multiclass_scores": floats([0, 0.9, 0, 0], [0] * 4)[None],
        "detection_scores": floats([0.9, 0]),
        "num_detections": floats(2),
        "raw_detection_boxes": floats([0] * 4, [0] * 4)[None],
    },
    {"b": floats(CORNERS)[None], "c": floats([1]), "s": floats([0.9])},
    floats([*CORNERS, 0.9, 1], [0] * 6)[None],
    floats([0, *CORNERS, 1, 0.9]),
    {"dets": floats([*CORNERS, 0.9])[None], "labels": np.array([[1]])},
    {"boxes": floats(CORNERS), "labels": np.array([1]), "scores": floats(0.9)},
    {"num": floats(1), "b": floats(CORNERS)[None], "classes": floats([1]), "s": floats([0.9])},
]


@pytest.mark.parametrize(
    ("answer", "facts"),
    [
        (YOLOX, {"decode": "yolox"}),
        (table(CELLS, [30, 30, 5, 5, 0, 0, 0], 3, [*CENTRE, 1, 0, 0.9]), {"decode": "yolox"}),
        (YOLOV5, {"decode": "yolov5"}),
        (YOLOV8, {"decode": "yolov8"}),
        (YOLOV8 / floats(96, 64, 96, 64, 1, 1)[:, None], {"decode": "yolov8"}),
        (YOLOV8, {"metadata": {"author": "Ultralytics", "task": "detect"}}),
        (DETR, {"decode": "detr"}),
        (RT_DETR, {"config": {"architectures": ["RTDetrForObjectDetection"]}}),
        *(
            (RT_DETR, {"config": {"architectures": [f"{name}ForObjectDetection"]}})
            for name in ("RfDetr", "LwDetr", "Deimv2", "RTDetrV2", "DFine")
        ),
        (DETR, {"config": {"architectures": ["DetrForObjectDetection"]}}),
        (RT_DETR, {"decode": "detr"}),
        (QUERIES, {"decode": "rtdetr"}),
        (QUERIES, ULTRALYTICS),
        (table(300, [0.5] * 4 + [0, 7], 3, [*SHARES, 0.9, 1]), ULTRALYTICS),
        (YOLOX, {"decode": lambda outputs, inputs: ([CORNERS], [0.9], [1])}),
        *((answer, {}) for answer in FINISHED),
    ],
)
def test_each_layout_gives_the_object(answer, facts):
    judge = judge_of("detect", [answer], [FEED], **facts)
    (found,) = judge.task.read(judge.reference[0], FEED)
    assert np.column_stack(found.kept[:3]).tolist() == [pytest.approx([*CORNERS, 0.9, 1], abs=1e-3)]


@pytest.mark.parametrize(
    ("answer", "layout", "hint"),
    [
        (YOLOX, "yolov5", "--decode yolox"),
        (YOLOX, "yolov8", "--decode yolox"),
        (YOLOX, None, "--decode yolox"),
        (YOLOV5, "yolox", "--decode yolov5"),
        (YOLOV5, "yolov8", "--decode yolov5"),
        (YOLOV8, "yolov5", "--decode yolov8"),
        (YOLOV8, "detr", "--decode yolov8"),
        (DETR, "yolov8", "--decode detr"),
        (DETR, None, "--decode detr"),
        (floats([1, 2, 3]), "detr", "FILE.py:NAME"),
    ],
)
def test_a_wrong_layout_is_refused_with_the_right_one(answer, layout, hint):
    with pytest.raises(InputError, match=f"expects .* but the model gives .*{hint}"):
        judge_of("detect", [answer], [FEED], decode=layout)


def test_the_command_line_lists_every_layout():
    assert tuple(DECODERS) == LAYOUTS


@pytest.mark.parametrize(
    ("rows", "percent"),
    [
        ([[*CORNERS, 0.3, 1]], 100),
        ([[*CORNERS, 0.9, 0]], 0),
        ([], 0),
        ([[20, 8, 36, 31.4, 0.9, 1]], 50),  # An IoU of 0.73 passes five of the ten limits
        ([[0, 0, 5, 5, 0.95, 1], [*CORNERS, 0.9, 1]], 50),
    ],
)
def test_agreement_is_the_precision_against_the_float_boxes(rows, percent):
    exact, found = floats([*CORNERS, 0.9, 1]), floats(*rows).reshape(-1, 6)
    result = agreement("detect", [exact], [found], [FEED])
    assert (result.percent, result.count) == (pytest.approx(percent), 1)


@pytest.mark.parametrize("result", [([CORNERS], [3], [0.9]), ([CORNERS], [0.9]), None])
def test_a_function_that_returns_no_boxes_scores_and_classes_is_refused(result):
    with pytest.raises(InputError, match="Return three arrays"):
        judge_of("detect", [YOLOX], [FEED], decode=lambda outputs, inputs: result)


def test_every_query_of_a_detr_counts_in_the_labelled_score():
    (found,) = judge_of("detect", [DETR], [FEED], decode="detr").task.read(DETR, FEED)
    assert (len(found.kept.scores), len(found.scored.scores)) == (1, 5)


def test_the_queries_of_rt_detr_are_not_advised_to_be_read_as_yolo():
    assert list(layout_flags({"y": QUERIES}, FEED)) == ["--decode rtdetr"]
