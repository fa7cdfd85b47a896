import dataclasses
import re
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from quantize_cli import __version__
from quantize_cli.cli.commands import ROOT, SUBCOMMANDS
from quantize_cli.cli.flags import FLAGS, GROUPS
from quantize_cli.recipe.keywords import flag_name
from quantize_cli.recipe.options import Options

DOCS = Path(__file__).parents[2] / "docs"


def test_help_imports_nothing_heavy(run_quantize):
    done = run_quantize("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "click" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir", "onnxruntime", "tqdm", "PIL"}


def test_help_is_grouped_and_has_a_flag_for_every_option(cli):
    text = cli("--help").stdout
    for heading in (*GROUPS, "Commands", "Examples"):
        assert f"\n{heading}:\n" in text
    for field in dataclasses.fields(Options):
        assert f"{flag_name(field.name)} " in text.replace("[no-]", "")


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_each_command_has_its_own_help(cli, name):
    done = cli(name, "-h")
    assert done.returncode == 0
    assert done.stdout.startswith(f"Usage: quantize {name} ")


def test_the_examples_in_the_help_parse():
    for command in (ROOT, *SUBCOMMANDS.values()):
        for example in command.examples:
            assert ROOT.make_context("quantize", example.split()[1:]).params


def test_version(cli):
    assert cli("--version").stdout == f"quantize {__version__}\n"


def test_the_manual_lists_exactly_the_flags():
    rows = re.findall(r"^\| `(?:-\w, )?(--[a-z-]+)", (DOCS / "cli.md").read_text(), re.MULTILINE)
    assert rows == [flag_name(name) for name in FLAGS]


def test_the_manual_lists_the_values_of_each_choice():
    rows = (DOCS / "cli.md").read_text().splitlines()
    for flag in (flag for flag in FLAGS.values() if flag.choices):
        (row,) = (row for row in rows if row.startswith(f"| `{flag_name(flag.name)} "))
        assert ", ".join(flag.choices) in row


@pytest.mark.parametrize("page", ["cli.md", "ci.md", "api.md", "migrating.md"])
def test_the_docs_name_only_flags_that_exist(page):
    lines = [line for line in (DOCS / page).read_text().splitlines() if "pip " not in line]
    named = set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][a-z-]+)", "\n".join(lines)))
    assert named <= {name.replace("_", "-") for name in FLAGS} | {"help", "version"}


@pytest.mark.parametrize(
    ("before", "typed", "offered"),
    [
        ([], "ins", ["inspect"]),
        (["model.onnx"], "--min-s", ["--min-sqnr", "--min-speedup"]),
        (["model.onnx", "--method"], "kl", ["kl", "kl-paddle", "kl-mxnet"]),
        (["inspect", "model.onnx"], "--t", ["--target"]),
        ([], "mod", ["file"]),
        (["compare", "model.onnx"], "", ["file"]),
        (["model.onnx", "--data"], "", ["file"]),
        (["model.onnx", "--output-dir"], "", ["dir"]),
    ],
)
def test_completion(project, before, typed, offered):
    items = ShellComplete(ROOT, {}, "quantize", "").get_completions(before, typed)
    assert [item.value if item.type == "plain" else item.type for item in items] == offered


def test_the_completion_script_is_printed_on_request(run_quantize):
    done = run_quantize(env={"_QUANTIZE_COMPLETE": "zsh_source"})
    assert done.returncode == 0
    assert "#compdef quantize" in done.stdout
