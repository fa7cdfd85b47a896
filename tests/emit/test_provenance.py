import dataclasses
import hashlib
import json
from pathlib import Path

import pytest

from quantize_cli import __version__
from quantize_cli.data.sample import Samples
from quantize_cli.drivers.single_call import SingleCall
from quantize_cli.job import Job
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import resolve
from quantize_cli.runtime.session import Machine
from quantize_cli.stages.load import load_model

SAMPLES = Samples((), (), True, ("a", "b"), ("c",), "two samples")


def record(samples=SAMPLES, **options):
    source = load_model(Path("model.onnx").absolute())
    job = Job(source, samples, resolve(Options(**options)), SingleCall(Machine()))
    return source.model.metadata_props | job.record()


def test_the_record_joins_the_users_metadata(project):
    entries = record(method="kl", prune_keep_first=False)
    options = json.loads(entries.pop("quantize.options"))
    assert (options["method"], options["prune-keep-first"]) == ("kl", False)
    assert entries == {
        "licence": "CC0",
        "quantize.version": __version__,
        "quantize.source_sha256": hashlib.sha256(Path("model.onnx").read_bytes()).hexdigest(),
        "quantize.data_sha256": SAMPLES.fingerprint,
    }


def test_options_that_cannot_change_the_model_leave_no_trace(project):
    assert record() == record(threads=3, batch_size=8, stats=(Path("s"),), strict=True)


@pytest.mark.parametrize(
    "option",
    [{"min_sqnr": 0.0}, {"max_drop": 0.0}, {"seed": 1}, {"min_speedup": 2}, {"max_size": 9}],
)
def test_options_that_steer_the_search_are_recorded(project, option):
    assert record() != record(**option)


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("overrides", Path),
        ("tokenizer", Path),
        ("labels", Path),
        ("preprocess", str),
        ("stats", lambda file: (Path(file), Path("samples.npy"))),
        ("metric", "{}:score".format),
    ],
)
def test_a_file_is_recorded_by_its_content_and_not_its_path(project, name, spell):
    for file, content in {"a.py": "same", "b.py": "same", "c.py": "other"}.items():
        Path(file).write_text(content)
    a, b, c = (record(**{name: spell(file)}) for file in ("a.py", "b.py", "c.py"))
    assert a == b != c


def test_evaluation_data_counts_only_where_the_search_reads_it(project):
    other = dataclasses.replace(SAMPLES, check_ids=("d",))
    assert record(other) == record()
    assert record(other, max_drop=1) != record(max_drop=1)
