import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

FAST = ("--data", "samples.npy", "--effort", "fast")


def statuses(done):
    return {result["model"]: result["status"] for result in json.loads(done.stdout)["results"]}


def test_a_batch_goes_on_past_a_failure_and_exits_with_the_worst_code(cli, project):
    Path("broken.onnx").write_text("no model")
    done = cli("broken.onnx", "model.onnx", *FAST, "--output-dir=a/b", "--report=a/b/all.json")
    assert done.returncode == 2
    assert sorted(os.listdir("a/b")) == ["all.json", "model.int8.onnx"]
    assert len(json.loads(Path("a/b/all.json").read_text())["results"]) == 2
    table = done.stdout.splitlines()[-2:]
    assert [row.split()[0] for row in table] == ["broken.onnx", "model.onnx"]


@pytest.mark.parametrize(
    ("other", "args", "message"),
    [
        ("v2/model.onnx", ["--output-dir", "v2"], "also the output for model.onnx"),
        ("model.int8.onnx", [], "also an input model"),
        ("b.onnx", ["-o", "out.onnx"], "--output-dir"),
        ("b.onnx", ["--stats", "shared.stats"], "one model"),
    ],
)
def test_clashing_files_are_refused_before_any_work(cli, project, other, args, message):
    Path("v2").mkdir()
    shutil.copy("model.onnx", other)
    before = sorted(Path().rglob("*"))
    done = cli("model.onnx", other, *FAST, *args)
    assert done.returncode == 2
    assert message in done.stderr
    assert sorted(Path().rglob("*")) == before


def test_earlier_outputs_are_known_by_their_record_and_not_their_name(cli, project):
    assert cli("model.onnx", *FAST, "-o", "small.onnx").returncode == 0
    shutil.copy("model.onnx", "theirs.int8.onnx")
    done = cli(*sorted(Path().glob("*.onnx")), *FAST, "--json")
    assert statuses(done) == {"model.onnx": "ok", "theirs.int8.onnx": "ok"}
    assert "small.onnx: passed over" in done.stderr
    assert cli("small.onnx", "model.int8.onnx", *FAST).returncode == 2


def retrain():
    model = onnx.load("model.onnx")
    model.graph.initializer[1].raw_data = bytes(4 * 128)
    onnx.save(model, "model.onnx")


def resample():
    np.save("samples.npy", 2 * np.load("samples.npy"))


def damage():
    os.truncate("model.int8.onnx", 500)


@pytest.mark.parametrize(
    ("change", "args", "status"),
    [
        (None, ["--threads=1", "--batch-size=2"], "skipped"),
        (None, ["--max-size=1MB"], "ok"),
        (None, ["--max-size=1KB"], "gate_missed"),
        (None, ["--method=minmax"], "ok"),
        (retrain, [], "ok"),
        (resample, [], "ok"),
        (damage, [], "bad_input"),
        (damage, ["-o", "model.int8.onnx"], "ok"),
    ],
)
def test_an_output_is_skipped_only_while_it_still_holds(cli, project, change, args, status):
    job = ("model.onnx", *FAST, "--skip-existing", "--json")
    assert statuses(cli(*job)) == {"model.onnx": "ok"}
    if change:
        change()
    before = os.stat("model.int8.onnx").st_ino
    assert statuses(cli(*job, *args)) == {"model.onnx": status}
    assert (os.stat("model.int8.onnx").st_ino != before) == (status == "ok")
