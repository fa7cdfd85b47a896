import json
import os
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import onnx
import onnx.parser
import pytest

DATA = ("--data", "samples.npy")
JOB = ("model.onnx", *DATA, "--effort", "fast")


def test_a_missed_gate_writes_the_reports_but_not_the_model(cli, project):
    Path("model.int8.onnx").write_text("earlier")
    reports = ["r.json", "r.md", "r.html"]
    gate = "-o", "model.int8.onnx", "--max-size", "1KB"
    done = cli(*JOB, *gate, *(f"--report={name}" for name in reports))
    assert done.returncode == 1
    assert re.search(r"error: --max-size missed: .* over the limit of 1,000", done.stderr)
    assert Path("model.int8.onnx").read_text() == "earlier"
    assert all("max-size" in Path(name).read_text() for name in reports)


def test_a_model_with_nothing_to_quantize_exits_1(cli, project):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[N,64] x) => (float[N,64] y)'
    onnx.save(onnx.parser.parse_model(text + "{ y = Tanh(x) }"), "model.onnx")
    done = cli(*JOB)
    assert done.returncode == 1
    assert "error: " in done.stderr
    assert not os.path.exists("model.int8.onnx")


def test_a_pattern_that_matches_nothing_exits_2(cli, project):
    done = cli(*JOB, "--exclude", "tail*")
    assert done.returncode == 2
    assert "tail*" in done.stderr


def test_quiet_hides_the_summary_and_warnings_and_verbose_adds_the_steps(cli, project):
    job = (*JOB, "--percentile", "99")
    quiet, plain, verbose = cli(*job, "-q"), cli(*job), cli(*job, "-v")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
    assert "warning: --percentile" in plain.stderr
    assert "--percentile" not in plain.stdout
    assert " ms] " in verbose.stderr
    assert " ms] " not in plain.stderr


def test_inspect_fails_a_model_that_breaks_the_targets_rules(cli, project):
    cli(*JOB)
    plain = cli("inspect", "model.int8.onnx")
    strict = cli("inspect", "model.int8.onnx", "--target", "tensorrt", "--json")
    assert (plain.returncode, strict.returncode) == (0, 1)
    assert "logits" in plain.stdout
    assert json.loads(strict.stdout)["exit_code"] == 1


def test_compare_measures_and_gates_an_existing_model(cli, project):
    cli(*JOB, "-o", "other.onnx")
    pair = ("compare", "model.onnx", "other.onnx", *DATA)
    assert cli(*pair, "--min-sqnr", "20").returncode == 0
    assert cli(*pair, "--min-sqnr", "90", "--report", "r.json").returncode == 1
    (result,) = json.loads(Path("r.json").read_text())["results"]
    assert (result["status"], result["output"]) == ("gate_missed", "other.onnx")
    assert 20 < result["sqnr_db"] < 90


def test_analyze_writes_overrides_that_the_main_job_reads(cli, project):
    Path("quantize.toml").write_text('output = "result.onnx"\ndata = "samples.npy"\ntune = false')
    done = cli("analyze", "model.onnx", "--config", "quantize.toml")
    assert done.returncode == 0, done.stderr
    assert all(words in done.stdout for words in ("hidden", "head", "model.overrides.toml"))
    assert not os.path.exists("result.onnx")
    assert cli(*JOB, "--overrides", "model.overrides.toml").returncode == 0


def test_analyze_replaces_its_own_file_until_someone_edits_it(cli, project):
    path = Path("model.overrides.toml")
    assert [cli("analyze", *JOB, "--json").returncode for _ in range(2)] == [0, 0]
    edited = path.read_text() + "# mine\n"
    path.write_text(edited)
    done = cli("analyze", *JOB)
    assert done.returncode == 2
    assert "edited" in done.stderr
    assert path.read_text() == edited


CI_PAGE = (Path(__file__).parents[2] / "docs/ci.md").read_text()


@pytest.mark.parametrize("heading", ["GitHub Actions", "GitLab"])
def test_the_ci_examples_run_and_leave_the_files_that_they_go_on_to_use(cli, project, heading):
    Path("quantize.toml").write_text(re.search(r"```toml\n(.*?)```", CI_PAGE, re.DOTALL)[1])
    Path("models").mkdir()
    Path("model.onnx").rename("models/classifier.onnx")
    shutil.copy("models/classifier.onnx", "models/ranker.onnx")
    example = re.search(rf"## {heading}\n.*?```yaml\n(.*?)```", CI_PAGE, re.DOTALL)[1]
    commands = re.findall(r"(?:run:|-) quantize (.*)", example)
    assert commands
    for command in commands:
        words = shlex.split(command)
        done = cli(*(a for w in words for a in (sorted(Path().glob(w)) if "*" in w else [w])))
        assert done.returncode == 0, done.stderr
    assert all(map(os.path.exists, re.findall(r"build/[\w./]*", example)))


def test_wildcards_that_the_shell_left_are_expanded_for_models_only(project, cli):
    done = cli("mod*.onnx", "--data", "samples.npy", "--exclude", "hea*", "--effort", "fast")
    assert (done.returncode, Path("model.int8.onnx").exists()) == (0, True)


def test_compare_needs_no_calibration_data(project, cli):
    done = cli("compare", "model.onnx", "model.onnx", "--eval-data", "samples.npy")
    assert (done.returncode, "checked on 48 samples" in done.stdout) == (0, True)
    assert "no samples to compare on" in cli("compare", "model.onnx", "model.onnx").stderr


def test_strict_counts_a_warning_about_the_options_and_writes_nothing(project, cli):
    done = cli(
        "model.onnx", "--data", "samples.npy", "--mode", "weights", "--method", "kl", "--strict"
    )
    assert (done.returncode, Path("model.int8.onnx").exists()) == (1, False)
    assert "--strict missed" in done.stderr


def test_a_node_s_name_stays_one_line_of_text_in_errors_and_overrides(project, cli, tiny_proto):
    name = tiny_proto.graph.node[0].name = "hidden\nerror: \u202eforged"
    onnx.save(tiny_proto, "model.onnx")
    done = cli("model.onnx", "--data", "samples.npy", "--exclude", "hidden_error: forged")
    assert r"hidden\nerror: \u202eforged" in done.stderr and done.stderr.count("\n") == 1
    cli("analyze", "model.onnx", "--data", "samples.npy", "--min-sqnr", "60")
    text = Path("model.overrides.toml").read_text()
    assert text.isascii() and name in tomllib.loads(text)["precision"]
