import json

import numpy as np
import pytest

from quantize_cli.errors import InputError
from tests.data.support import ROW, load, numbered, numbers, said, spec, write

SCORES = (spec("y", "batch", 3),)
CALIBRATION = numbered(4, 100)


def identity_score(metric, feeds):
    """The score of a model whose output is its input, given one feed at a time."""
    return metric.score({"y": feed["x"]} for feed in feeds)


def top1(eval_data, inputs=ROW, outputs=SCORES, **options):
    samples = load(CALIBRATION, inputs, eval_data=eval_data, outputs=outputs, **options)
    return identity_score(samples.metric, samples.check)


def save(folder, names):
    """Four samples that the identity model puts in classes 0, 1, 2 and 2."""
    for name, row in zip(names, np.eye(3)[[0, 1, 2, 2]] * [[1], [2], [3], [4]], strict=True):
        np.save(write(folder / f"{name}.npy", ""), row)
    return folder


@pytest.mark.parametrize(
    "content",
    [
        "file,label\nd.npy,0\nsub/c.npy,2\nb.npy,1\né.npy,0\n",
        "\ufeffMy labels\r\n\r\nLabel;File\r\n0;e\u0301\r\n1;b\r\n2,0;C:\\sub\\c.npy\r\n0;d\r\n",
        "é.npy 0\nb.npy 1\nc.npy 2\nd.npy 0\n",
        "img,cls\né.npy,0\nb.npy,1\nc.npy,2\nd.npy,0\n",
    ],
)
def test_a_csv_labels_files_by_name(tmp_path, content):
    folder = save(tmp_path, ["é", "b", "sub/c", "d"])
    assert top1(folder, labels=write(tmp_path / "truth.csv", content)) == 0.75


@pytest.mark.parametrize("content", ["0\n1\n0\n", "label\n0\n1\n0", "index,label\n1,1\n0,0\n2,0"])
@pytest.mark.parametrize("batch", ["batch", 2])
def test_arrays_take_labels_by_position(tmp_path, content, batch):
    labels = write(tmp_path / "labels.csv", content)
    assert top1(np.eye(3), [spec("x", batch, 3)], labels=labels) == 2 / 3


def test_batched_feeds_take_a_label_for_each_row(tmp_path):
    np.save(tmp_path / "labels.npy", [0, 1, 0])
    assert top1([np.eye(3)[:2], np.eye(3)[2:]], labels=tmp_path / "labels.npy") == 2 / 3


def test_table_rows_take_their_own_label_column_or_are_joined_by_id(tmp_path):
    rows = write(tmp_path / "rows.csv", "id,a,b,c,label\n9,1,0,0,0\n4,0,1,0,2\n")
    assert top1(rows) == top1(rows, labels=rows) == 0.5
    assert top1(rows, labels=write(tmp_path / "l.csv", "id,label\n4,1\n9,0\n")) == 1


@pytest.mark.parametrize("classes", ["012", ("ant", "bee", "cat")])
def test_each_folder_is_a_class(tmp_path, classes):
    a, b, c = classes
    assert top1(save(tmp_path, [f"{a}/1", f"{b}/1", f"{c}/1", f"{a}/2"])) == 0.75


def test_class_names_come_from_the_model_config(tmp_path):
    write(tmp_path / "config.json", json.dumps({"id2label": {0: "Dog", 1: "cat", 2: "ant"}}))
    folder = save(tmp_path / "eval", ["dog/1", "cat/1", "ant/1", "ant/2"])
    assert top1(folder, model=tmp_path / "model.onnx") == 1


def test_folders_that_are_not_the_classes_are_refused_or_left_unscored(tmp_path):
    folder = save(tmp_path, ["day/1", "day/2", "night/1", "night/2"])
    with pytest.raises(InputError, match="'day' cannot be mapped"):
        top1(folder, labels=folder)
    samples = load(CALIBRATION, eval_data=folder, outputs=SCORES)
    assert samples.metric is None and "Top-1 was not measured" in said(samples)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,0\nb,1\nc,2\n", r"no label for .*d\.npy"),
        ("a,0\nb,1\nc,2\nd,3\n", "count from 0 to 2"),
        ("a,0\nb,1\nc,2\nd,0.5\n", "'0.5' cannot be mapped"),
        ("a,ant\nb,bee\nc,cat\nd,cat\n", "'ant' cannot be mapped"),
        ("a,0\na,1\nb,1\nc,2\nd,2\n", "different labels"),
        ("file,label\na,0\nb,\nc,2\nd,2\n", "line 3: has no label"),
        ("0\n1\n", "2 labels for the 4"),
    ],
)
def test_labels_that_would_need_a_guess_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        top1(save(tmp_path, "abcd"), labels=write(tmp_path / "labels.csv", content))


def test_one_row_cannot_label_two_files(tmp_path):
    folder = save(tmp_path, ["x/a", "y/a", "b", "c"])
    with pytest.raises(InputError, match="with its folder"):
        top1(folder, labels=write(tmp_path / "labels.csv", "a,0\nb,1\nc,2\n"))


def test_top1_is_refused_for_a_model_without_class_scores(tmp_path):
    labels = write(tmp_path / "labels.csv", "0\n1\n2\n")
    with pytest.raises(InputError, match="--metric"):
        top1(np.eye(3), outputs=[spec("boxes", 1, 100, 4)], labels=labels)


def test_a_metric_file_gets_outputs_and_typed_labels(tmp_path):
    code = (
        "def dot(outputs, labels):\n return sum(o['y'][0, 0] * l for o, l in zip(outputs, labels))"
    )
    metric = f"{write(tmp_path / 'm.py', code)}:dot"
    labels = write(tmp_path / "labels.csv", "score\n0,5\n2,25\n")
    assert top1(numbered(2, 1), labels=labels, metric=metric) == 5


def test_without_labels_a_metric_gets_all_the_feeds():
    assert top1(numbered(50), samples=4, metric=lambda _, feeds: sum(numbers(feeds))) == 1225


@pytest.mark.parametrize("metric", [lambda o, r: 1 / 0, lambda o, r: None, lambda o, r: np.nan])
def test_a_faulty_metric_is_bad_input(metric):
    with pytest.raises(InputError, match="The metric"):
        top1(numbered(2), metric=metric)


def test_max_drop_searches_and_reports_on_separate_halves(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(40) % 3)
    rows = np.eye(3)[np.arange(40) % 3] * np.arange(1, 41)[:, None]
    samples = load(CALIBRATION, eval_data=rows, labels=tmp_path / "labels.npy", max_drop=1)
    search, check = ({f["x"].max() for f in half} for half in (samples.search, samples.check))
    assert (len(search), len(check), search & check) == (20, 20, set())
    assert identity_score(samples.search_metric, samples.search) == 1
    assert identity_score(samples.metric, samples.check) == 1


@pytest.mark.parametrize("eval_data", [None, numbered(4)])
def test_max_drop_without_a_score_is_refused(eval_data):
    with pytest.raises(InputError, match="--max-drop needs a task score"):
        load(CALIBRATION, eval_data=eval_data, max_drop=1)
