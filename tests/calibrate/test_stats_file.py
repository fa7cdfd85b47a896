import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from quantize_cli.calibrate.stats_file import Calibration, load, merge, reuse_or_collect, save
from quantize_cli.data.sample import Samples
from quantize_cli.errors import InputError
from tests.calibrate.summaries import assert_same, summarise

STORED = Path(__file__).parents[1] / "formats" / "statistics-v1.stats"


def calibration(ids="abc", key="model", tensors=("x", "y")):
    def values(sample, tensor):
        return np.random.default_rng([ord(sample), ord(tensor)]).normal(
            0, 2 ** (ord(sample) % 5), 50
        )

    return Calibration(key, tuple(ids), {t: summarise(values(s, t) for s in ids) for t in tensors})


def run(paths, ids="abc", key="model", tensors=("x", "y"), check="z"):
    """The statistics, the notes as one text, and whether a calibration pass was made."""
    samples = Samples((), (), True, tuple(ids), tuple(check), "")
    passes = []

    def collect():
        passes.append(ids)
        return dict(calibration(ids, key, tensors).tensors)

    found, notes = reuse_or_collect(
        paths, key, samples.calibration_ids, samples.check_ids, tensors, collect
    )
    return found, " ".join(notes), bool(passes)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "saved.stats"
    save(path, calibration())
    return path


def saved_parts(folder, *parts):
    paths = [folder / f"{index}.stats" for index in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        save(path, part)
    return paths


def rewrite(path, change):
    document = json.loads(gzip.decompress(path.read_bytes()))
    change(document)
    path.write_bytes(gzip.compress(json.dumps(document, separators=(",", ":")).encode()))


def test_the_stored_sample_of_format_1_is_still_read():
    found = load(STORED)
    assert (found.model_key, found.sample_ids) == ("model-key", ("first", "second"))
    assert_same(found.tensors["hidden"], summarise([[-1.5, 0, 0, 0.25, 3, np.nan], [0.5, 7]]))
    assert found.tensors["unseen"].count == 0


def test_without_a_path_nothing_is_said():
    assert run([])[1:] == ("", True)


def test_a_file_is_saved_and_then_reused_without_a_pass(tmp_path):
    path = tmp_path / "new.stats"
    fresh, notes, collected = run([path])
    assert collected and "Saved" in notes
    reused, notes, collected = run([path], tensors=("y",))
    assert not collected and "Reused" in notes
    assert_same(reused["y"], fresh["y"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"key": "other"}, "another model"),
        ({"ids": "ab"}, "other samples"),
        ({"ids": "abcd"}, "other samples"),
        ({"ids": "cba"}, "another order"),
        ({"tensors": ("x", "w")}, "such as 'w'"),
    ],
)
def test_a_stale_file_is_replaced_with_the_reason(path, change, reason):
    _, notes, collected = run([path], **change)
    assert collected and reason in notes
    assert run([path], **change)[2] is False


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:-5], id="truncated"),
        pytest.param(lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:], id="a bit"),
        pytest.param(lambda data: data + b"more", id="appended to"),
        pytest.param(lambda data: pickle.dumps({"x": 1}), id="a pickle"),
        pytest.param(lambda data: gzip.compress(b'{"format":1}'), id="other JSON"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_and_kept(path, damage):
    content = damage(path.read_bytes())
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"saved\.stats: is damaged"):
        run([path])
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "edit",
    [{"bins": [1]}, {"minimum": float("nan")}, {"exponent": 3}, {"samples": 0}, {"count": "9"}],
)
def test_figures_that_contradict_each_other_are_refused(path, edit):
    rewrite(path, lambda document: document["tensors"]["x"].update(edit))
    with pytest.raises(InputError, match="is damaged"):
        load(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    rewrite(path, lambda document: document.update(format=2))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        run([path])


def test_a_path_that_cannot_be_written_is_refused_before_the_pass(tmp_path):
    for path in tmp_path, tmp_path / "no" / "such.stats":
        with pytest.raises(InputError):
            reuse_or_collect([path], "model", ("a",), (), [], lambda: pytest.fail("calibrated"))


def test_parts_merge_into_what_one_run_gives(tmp_path):
    paths = saved_parts(tmp_path, calibration("ab"), calibration("c"), calibration("de"))
    before = [path.read_bytes() for path in paths]
    found, notes, collected = run(paths)
    assert not collected and "5 samples from 3 files" in notes and "check" not in notes
    for name, expected in calibration("abcde").tensors.items():
        assert_same(found[name], expected)
    assert [path.read_bytes() for path in paths] == before


def test_check_samples_among_the_merged_ones_are_pointed_out(tmp_path):
    paths = saved_parts(tmp_path, calibration("ab"), calibration("cd"))
    assert "1 of the 2 check samples" in run(paths, check="dz")[1]


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ({"ids": "bc"}, "shares samples with"),
        ({"ids": "c", "key": "other"}, "another model"),
        ({"ids": "c", "tensors": ("x",)}, "lacks 1 of the tensors"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(tmp_path, second, reason):
    with pytest.raises(InputError, match=rf"1\.stats: .*{reason}"):
        run(saved_parts(tmp_path, calibration("ab"), calibration(**second)))


def test_a_missing_or_repeated_part_is_refused(path):
    with pytest.raises(InputError, match=r"gone\.stats: cannot be read"):
        run([path, path.with_name("gone.stats")])
    with pytest.raises(InputError, match="twice"):
        run([path, path])


def test_merge_refuses_parts_of_different_models():
    with pytest.raises(InputError, match="another model"):
        merge({Path("a"): calibration("a"), Path("b"): calibration("b", key="other")})
