import ast
import re
from collections import Counter
from pathlib import Path

from quantize_cli.audit.rules import RULES
from quantize_cli.emit.layers import WRITERS
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.targets import TARGETS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "quantize_cli"


def documented_rows():
    table = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("##")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"\w+", cell)}


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((part, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_down_the_documented_table():
    rows = documented_rows()
    assert {path.name for path in PACKAGE.iterdir() if (path / "__init__.py").exists()} <= set(rows)
    own = {
        (part, name.split(".")[1]) for part, name in imports() if name.startswith("quantize_cli")
    }
    ranked = {(a, b) for a, b in own if a != b and a in rows and b in rows}
    assert not {(a, b) for a, b in ranked if rows[a] >= rows[b]}


def test_only_the_runtime_package_imports_onnxruntime():
    assert {part for part, name in imports() if name.startswith("onnxruntime")} == {"runtime"}


def test_measurements_reach_the_model_only_through_a_driver():
    loaders = ("runtime.session.Session", "runtime.session.worker_session")
    measuring = {"calibrate", "rescale", "rounding", "search", "verify", "stages", "tasks"}
    assert not {part for part, name in imports() if name.endswith(loaders)} & measuring


def test_no_stage_is_handed_the_whole_job():
    assert {part for part, name in imports() if name.endswith("job.Job")} == {"api", "pipeline"}


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_precisions_are_told_apart_by_their_rows_and_not_by_their_names():
    for path in PACKAGE.rglob("*.py"):
        assert not re.search(r'precision(\.name)? (==|!=|in|not in) \(?"', path.read_text()), path


def test_every_row_names_things_that_exist():
    assert {row.writer for row in PRECISIONS.values() if not row.is_float} <= WRITERS.keys()
    for target in TARGETS.values():
        assert set(target.rules.split()) <= RULES.keys()
        assert {*target.formats, *target.steps} <= PRECISIONS.keys()


def test_the_tests_mirror_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert [x for x in folders if not ((PACKAGE / x).is_dir() or (ROOT / x).is_dir())] == []
