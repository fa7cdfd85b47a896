import shutil
import sys

import click
import numpy as np
import pytest

from benchmarks import listings, meter, page, race, tasks
from benchmarks.__main__ import _claim_cache
from benchmarks.suites import SUITES
from benchmarks.workspace import Workspace


def test_a_stage_runs_again_only_when_its_key_changes_or_it_is_redone(tmp_path):
    calls = []

    def run(key, redo=()):
        space = Workspace(tmp_path, tmp_path, redo=frozenset(redo))
        return space.stage("speed", tmp_path, key, lambda: calls.append(key) or {"key": key})

    assert [run("a"), run("a"), run("b")] == [{"key": "a"}, {"key": "a"}, {"key": "b"}]
    assert calls == ["a", "b"]
    run("b", redo=["build"])
    assert calls == ["a", "b"]
    run("b", redo=["speed"])
    assert calls == ["a", "b", "b"]


def test_peak_memory_is_the_commands_own(tmp_path):
    ballast = b"x" * 300_000_000
    record = meter.measure([sys.executable, "-c", "b'x' * int(1e8)"], tmp_path / "log")
    assert 100 < record["peak_mb"] < len(ballast) / 2e6


def test_a_missed_gate_is_reported_by_its_error_and_not_by_the_summary(tmp_path):
    code = "raise SystemExit('error: gate missed\\n  Size 4x smaller')"
    record = meter.measure([sys.executable, "-c", code], tmp_path / "log")
    assert record["error"] == "exit 1: error: gate missed"


def test_a_failed_tool_keeps_its_row_without_local_paths(tmp_path):
    code = "raise SystemExit('cannot read /some/folder/model.onnx')"
    record = meter.measure([sys.executable, "-c", code], tmp_path / "log")
    saved = page.save(tmp_path, "peers", SUITES["peers"].rows[0], record, "a Z80")
    text = page.fill("<!-- peers: Smaller --><!-- end -->", saved)
    assert "| ResNet-18 | `quantize` | failed: `exit 1: cannot read model.onnx` |" in text


def test_sqnr_is_that_of_the_worst_output():
    reference = [{"a": np.ones(4), "b": np.ones(4)}]
    seen = [{"a": np.full(4, 1.01), "b": np.full(4, 1.1)}]
    assert tasks.judge(tasks.OUTPUTS, seen, reference, np.array([])) == {
        "sqnr_db": pytest.approx(20)
    }


def test_perplexity_scores_each_next_token():
    ids = np.array([[0, 1, 2]])
    logits = np.log([[[0.25, 0.5, 0.25], [0.75, 0.125, 0.125], [0.1, 0.1, 0.8]]])
    seen = [tasks.PERPLEXITY.observe({"logits": logits}, {"input_ids": ids})]
    assert tasks.judge(tasks.PERPLEXITY, seen, seen, np.array([]))["score"] == pytest.approx(4)


def test_the_page_shows_what_the_data_file_holds():
    text = page.PAGE.read_text(encoding="utf-8")
    assert page.fill(text, page.read(page.PAGE.parent)) == text


@pytest.mark.parametrize(
    ("task", "score", "races"),
    [
        (tasks.TOP_1, 79.3, True),
        (tasks.TOP_1, 79.1, False),
        (tasks.PERPLEXITY, 70, True),
        (tasks.PERPLEXITY, 81, False),
    ],
)
def test_only_a_peer_that_keeps_the_score_is_raced(task, score, races):
    assert race.keeps_score({"score": score, "float_score": 80}, task) == races
    assert not race.keeps_score({"error": "exit 1"}, task)


def test_a_row_replaces_only_itself_and_is_shown_with_its_own_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    page.PAGE.write_text("<!-- float8: SQNR dB -->old<!-- end -->")
    first, second = SUITES["float8"].rows
    for item in (second, first):
        page.save(tmp_path, "float8", item, {"sqnr_db": 31.4}, "a Z80")
    assert "\nOn a Z80.\n" in page.publish(tmp_path).read_text()
    page.save(tmp_path, "float8", first, {"sqnr_db": 27.1}, "a 6502")
    assert page.publish(tmp_path).read_text().splitlines()[4:-2] == [
        f"| ResNet-50 | {first.title} [1] | 27.1 |",
        f"| DistilBERT | {second.title} [2] | 31.4 |",
        "",
        "On [1] a 6502; [2] a Z80.",
    ]


def test_a_listing_replaces_all_its_lines_and_no_other_published_record(tmp_path):
    shutil.copy(page.PAGE.with_name(page.DATA), tmp_path)
    others = [x for x in page.read(tmp_path) if x["row"] != "jobs yolox"]
    new = page.save(tmp_path, "jobs", SUITES["jobs"].rows[0], {"lines": [{"mAP": 1}]}, "a Z80")
    assert [x for x in page.read(tmp_path) if x not in new] == others
    assert len(page.read(tmp_path)) == len(others) + 1


def test_the_cache_of_another_processor_is_refused(tmp_path):
    space = Workspace(tmp_path, tmp_path)
    _claim_cache(space, "a Z80, onnxruntime 1.24")
    _claim_cache(space, "a Z80, onnxruntime 1.32")
    with pytest.raises(click.UsageError, match="measured on a Z80"):
        _claim_cache(space, "a 6502, onnxruntime 1.32")


def test_the_lines_that_a_command_prints_of_one_file_become_one_row():
    printed = """a banner
{"job": "yolox", "file": "ours", "seconds": 61.25, "warnings": []}
{"job": "yolox", "file": "float", "mAP": 33.791, "speedup": 1}
{"job": "yolox", "file": "ours", "printed": {"quantized_score": 0.334, "agreement": null}}
{"job": "yolox", "file": "ours", "printed": {"float_score": 0.338}}"""
    row = {"lines": listings.merged(printed)}
    assert page.lines("jobs", SUITES["jobs"].rows[0], row) == [
        {
            "model": "yolox",
            "tool": "ours",
            "figures": {"Printed score": "33.40%", "Time s": "61.2"},
        },
        {
            "model": "yolox",
            "tool": "float",
            "figures": {"Figures": "mAP 33.79", "Over float": "1.00x"},
        },
    ]


def test_flags_are_shown_as_code_and_a_tiny_gain_as_no_loss():
    line = {"job": "ocr", "file": "--effort fast ", "agreement": 99.5, "drop_percent": -0.02}
    assert page.lines("floors", SUITES["floors"].rows[0], {"lines": [line]}) == [
        {
            "model": "ocr",
            "tool": "`--effort fast`",
            "figures": {"Agreement": "99.5%", "Score lost": "0.0%"},
        }
    ]
