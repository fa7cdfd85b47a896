"""Keypoints, instance masks and rotated boxes. `benchmarks.heads` runs Ultralytics itself."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from pycocotools.cocoeval import Params

import quantize_cli
from quantize_cli import InputError
from quantize_cli.report.page import render_html
from quantize_cli.tasks.choose import choose_task
from quantize_cli.tasks.task import TaskSetup
from tests.models import jobs
from tests.tasks.support import judge_of

PICTURE = {"x": np.zeros((1, 3, 64, 64), np.float32)}
CELLS = 8 * 8 + 4 * 4 + 2 * 2
THEIRS = {"pose": "pose", "instances": "segment", "oriented": "obb"}
LEFT_HALF = np.broadcast_to(np.where(np.arange(16) < 8, 1, -1), (1, 1, 16, 16)).astype("f")


def answer(more, box=(32, 32, 32, 16), finished=False):
    """One object, and a fainter copy of it."""
    rows = np.zeros((CELLS, 4 + 2 + len(more)), np.float32)
    rows[:2] = [*box, 0, 0.9, *more], [*box, 0, 0.5, *more]
    if finished:
        corners = box if len(more) == 1 else [*np.subtract(box[:2], 16), *np.add(box[:2], 16)]
        return {"y": np.array([[[*corners, 0.9, 1, *more]]], np.float32)}
    return {"y": rows.T[None]}


def overlap(name, exact, found, **facts):
    task = judge_of(name, [exact], [PICTURE], **facts).task
    (one,), (other,) = (task.read(x, PICTURE) for x in (exact, found))
    assert len(one.kept.scores) == 1 and one.kept.classes.tolist() == [1]
    return task.overlaps(other.kept, task.as_truth(one.kept)).item()


@pytest.mark.parametrize("finished", [False, True])
def test_keypoints_are_compared_by_cocos_similarity_where_they_are_seen(finished):
    points = np.tile([30.0, 30, 0.9], (17, 1))
    points[5, 2] = 0.1
    exact, found = (
        answer(x.ravel(), (32, 32, 32, 32), finished)
        for x in (points, points + np.array([3, 0, 0]))
    )
    spreads = np.delete(Params("keypoints").kpt_oks_sigmas, 5)
    wanted = np.exp(-9 / (2 * spreads) ** 2 / (0.53 * 32 * 32) / 2).mean()
    assert overlap("pose", exact, found) == pytest.approx(wanted, rel=1e-4)


def test_a_mask_is_its_prototypes_sum_inside_its_box():
    exact, found = (answer([sign]) | {"prototypes": LEFT_HALF} for sign in (1, -1))
    assert overlap("instances", exact, found) == 0
    assert overlap("instances", exact, exact | {"prototypes": np.abs(LEFT_HALF)}) == 0.5


@pytest.mark.parametrize("finished", [False, True])
def test_rotated_boxes_are_compared_as_gaussians(finished):
    def turned(angle, box=(32, 32, 32, 16)):
        return answer([angle], box, finished)

    same = turned(0.3 + np.pi / 2, (32, 32, 16, 32))
    assert overlap("oriented", turned(0.3), same) == pytest.approx(1, abs=1e-3)
    # Bhattacharyya's coefficient of variances (4, 1) and (1, 4) is 2 / 2.5.
    assert overlap("oriented", turned(0), turned(np.pi / 2)) == pytest.approx(1 - 0.2**0.5, 1e-4)


@pytest.mark.parametrize("name", THEIRS)
def test_the_metadata_picks_the_task_even_after_a_suppression_and_other_outputs_are_refused(name):
    setup = TaskSetup(metadata={"author": "Ultralytics", "task": THEIRS[name]}, suppressed={"y"})
    assert choose_task("auto", setup).name == name
    with pytest.raises(InputError, match=f"--task {name} expects Ultralytics"):
        judge_of(name, [np.zeros((1, 10), "f")], [PICTURE])


def with_shapes(name):
    """The detector of coloured cells, whose objects are each one cell of 8 x 8 pixels."""
    facts = {"author": "Ultralytics", "task": THEIRS[name], "kpt_shape": "[1, 2]"}
    model, centres = jobs.detector(**facts), np.indices((8, 8))[::-1].reshape(2, -1) * 8 + 4
    more = centres if name == "pose" else np.full((1, 64), name == "instances")
    constants = {"more": more[None].astype("f"), "pads": np.array([0] * 5 + [CELLS - 64])}
    constants["ones"] = np.ones((1, 1, 64, 64), "f")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in constants.items())
    model.graph.node.append(make_node("Concat", ["y", "more"], ["whole"], axis=1))
    model.graph.node.append(make_node("Pad", ["whole", "pads"], ["output0"]))
    model.graph.node.append(make_node("Identity", ["ones"], ["output1"]))
    shapes = {"output0": (1, 7 + len(more), CELLS), "output1": (1, 1, 64, 64)}
    del model.graph.output[:]
    for output in list(shapes)[: 1 + (name == "instances")]:
        model.graph.output.append(onnx.helper.make_tensor_value_info(output, 1, shapes[output]))
    return model


def label(name, kind, left, top, side, wrong):
    """A wrong one has the right centre, and another shape."""
    x, y, size = (left + side / 2) / 128, (top + side / 2) / 96, np.array([side / 128, side / 96])
    if name == "pose":
        return [kind, x, y, *size, x + 0.3 * wrong, y]
    around = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * size / 2 * (3 if wrong else 0.99)
    return [kind, *(around + np.array([x, y])).ravel()]


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("name", THEIRS)
def test_the_first_command_needs_only_pictures_and_scores_the_shapes(name, wrong, tmp_path):
    onnx.save(with_shapes(name), tmp_path / "m.onnx")
    (tmp_path / "labels").mkdir()
    for number, objects in jobs.scenes(tmp_path / "photos", 40).items():
        rows = (label(name, *x[:4], wrong) for x in objects)
        (tmp_path / f"labels/{number}.txt").write_text(
            "\n".join(" ".join(map(str, x)) for x in rows)
        )
    given = tmp_path / "m.onnx", tmp_path / "photos"
    result = quantize_cli.quantize(*given, labels=tmp_path / "labels", effort="fast", threads=1)
    assert result.agreement.task == name and result.agreement.percent > 80
    assert result.task.float_score < 0.1 if wrong else result.task.float_score > 0.4
    assert render_html([result]).count("<img") == 8
