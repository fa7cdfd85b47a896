import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from quantize_cli.errors import InputError
from tests.data.support import load, numbered, numbers, said, spec, write

SAVERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, a: np.save(path, np.asfortranarray(a)),
    "big-endian.npy": lambda path, a: np.save(path, a.astype(">f8")),
    "batched.npy": lambda path, a: np.save(path, a[:, None]),
    "a.npz": lambda path, a: np.savez(path, x=a),
    "unnamed.npz": np.savez,
    "packed.npz": lambda path, a: np.savez_compressed(path, x=a),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("batch", [1, "batch", None])
def test_every_form_of_stack_gives_the_same_feeds_and_ids(tmp_path, name, batch):
    rows = np.arange(15, dtype=np.float32).reshape(5, 3)
    SAVERS[name](tmp_path / name, rows)
    samples = load(tmp_path / name, [spec("x", batch, 3)])
    assert [feed["x"].tolist() for feed in samples.calibration] == rows[:, None].tolist()
    assert samples.calibration[0]["x"].dtype == np.float32
    assert samples.calibration_ids == load(rows).calibration_ids


def test_a_folder_is_read_in_natural_order_without_hidden_or_unrelated_files(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"s{number}.npy", numbered(1, number)[0])
    write(tmp_path / "._s1.npy", "resource fork")
    write(tmp_path / "notes.md", "notes")
    (tmp_path / "loop").symlink_to(tmp_path)
    samples = load(tmp_path)
    assert numbers(samples.calibration) == [1, 2, 10]
    assert "notes.md" in said(samples)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz"])
def test_a_stack_is_never_held_in_memory_and_threads_can_share_it(tmp_path, name):
    stack = np.arange(400, dtype=np.float32)[:, None].repeat(25_000, axis=1)
    SAVERS[name](tmp_path / name, stack)
    tracemalloc.start()
    samples = load(tmp_path / name, [spec("x", 1, 25_000)])
    alone = numbers(samples.calibration)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stack.nbytes / 8
    with ThreadPoolExecutor(4) as pool:
        assert numbers(pool.map(samples.calibration.__getitem__, range(len(alone)))) == alone


def test_rows_fill_a_fixed_batch_and_none_is_dropped():
    feeds = load(numbered(6), [spec("x", 4, 3)]).calibration
    assert [feed["x"][:, 0].tolist() for feed in feeds] == [[0, 1, 2, 3], [4, 5, 4, 5]]


def test_feeds_with_their_own_small_batches_stay_whole():
    feeds = load([{"x": numbered(rows)} for rows in (1, 3, 2)]).calibration
    assert [len(feed["x"]) for feed in feeds] == [1, 3, 2]


def test_a_sequence_axis_is_not_split():
    assert len(load(numbered(20), [spec("x", "seq_len", 3)]).calibration) == 1


def test_a_scalar_beside_a_stack_serves_every_sample():
    inputs = [spec("x", 1, 3), spec("rate", dtype="int64"), spec("gain")]
    feed = load({"x": numbered(3), "rate": 8000, "gain": [1, 2, 3]}, inputs).calibration[2]
    assert (feed["rate"].shape, feed["rate"], feed["gain"]) == ((), 8000, 3)


def test_a_shared_input_is_not_split_when_its_length_happens_to_be_the_count():
    inputs = [spec("x", 1, 3), spec("table", 2, 3)]
    feeds = load({"x": numbered(2), "table": numbered(2, 7)}, inputs).calibration
    assert [feed["table"][:, 0].tolist() for feed in feeds] == [[7, 8], [7, 8]]


def test_each_input_can_have_its_own_path(tmp_path):
    np.save(tmp_path / "x.npy", numbered(4))
    np.save(tmp_path / "y.npy", numbered(4, 10))
    inputs = [spec("x", 1, 3), spec("y", 1, 3)]
    feed = load([f"y={tmp_path}/y.npy", tmp_path / "x.npy"], inputs).calibration[3]
    assert (feed["x"][0, 0], feed["y"][0, 0]) == (3, 13)
    np.save(tmp_path / "y.npy", numbered(3))
    with pytest.raises(InputError, match="different numbers of samples"):
        load([f"y={tmp_path}/y.npy", f"x={tmp_path}/x.npy"], inputs)
    with pytest.raises(InputError, match="No data for y"):
        load(f"x={tmp_path}/x.npy", inputs)


class Reader:
    def __init__(self):
        self.feeds = ({"x": row} for row in numbered(5))

    def get_next(self):
        return next(self.feeds, None)


def reusing_one_buffer():
    buffer = np.zeros((1, 3))
    for number in range(5):
        buffer[:] = number
        yield buffer


@pytest.mark.parametrize("make", [Reader, reusing_one_buffer, lambda: reusing_one_buffer])
def test_one_shot_sources_can_be_read_again_in_any_order(make):
    feeds = load(make()).calibration
    assert numbers(feeds) == [0, 1, 2, 3, 4]
    assert numbers(feeds[::-1]) == [4, 3, 2, 1, 0]


def test_an_endless_generator_is_cut_off_with_a_note():
    samples = load(({"x": numbered(1, n)} for n in itertools.count()), samples=8)
    assert len(samples.calibration) == 8
    assert "only its first 256" in said(samples)


def test_a_script_yields_feeds_and_its_prints_stay_off_stdout(tmp_path, capsys):
    script = write(tmp_path / "f.py", "def feeds():\n print('hi')\n yield {'x': [7, 7, 7]}\n")
    assert numbers(load(f"{script}:feeds").calibration) == [7]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def feeds():\n yield 1 / 0", r"ZeroDivisionError.*line 2"),
        ("def feeds(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def other(): pass", r"no function feeds.*other"),
        ("def feeds(): pass", "gave NoneType"),
    ],
)
def test_a_fault_in_a_script_is_bad_input(tmp_path, code, message):
    with pytest.raises(InputError, match=message):
        load(f"{write(tmp_path / 'f.py', code)}:feeds")


def test_onnx_test_folders_are_read_without_their_outputs(tmp_path):
    for index, (name, value) in itertools.product((0, 1), [("input_0", 1), ("output_0", 9)]):
        tensor = onnx.numpy_helper.from_array(numbered(1, value + index))
        write(tmp_path / f"test_data_set_{index}/{name}.pb", tensor.SerializeToString())
    assert numbers(load(tmp_path).calibration) == [1, 2]


@pytest.mark.parametrize(
    ("arrays", "dtype", "message"),
    [
        ({"y": numbered(2)}, "float32", "no array for input x; it has y"),
        ({"x": np.zeros((2, 4))}, "float32", r"shape 2x4 does not fit input x \(float32, 1x3\)"),
        ({"x": np.full((2, 3), 0.5)}, "int64", "would change them"),
        ({"x": np.full((2, 3), 300)}, "uint8", "would change them"),
        ({"x": np.full((2, 3), 1e300)}, "float32", "would change them"),
        ({"x": np.full((2, 3), "a")}, "float32", "not real numbers"),
        ({"x": [[1, 1, 1], [np.nan, np.inf, np.nan]]}, "float32", r"\[1\]: no finite value"),
        ({"x": np.array([{}], object)}, "float32", "pickled"),
        ({"x": np.zeros((0, 3))}, "float32", "no samples"),
    ],
)
def test_unusable_arrays_are_refused_by_name(tmp_path, arrays, dtype, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=f"bad.npz.*{message}"):
        load(tmp_path / "bad.npz", [spec("x", 1, 3, dtype=dtype)])


def test_raw_pixels_are_not_cast_to_floats():
    with pytest.raises(InputError, match="raw pixels"):
        load(np.ones((2, 3, 4, 4), np.uint8), [spec("x", 1, 3, 4, 4)])


def test_nan_in_part_of_a_sample_is_kept():
    assert np.isnan(load(np.array([1, 2, np.nan])).calibration[0]["x"][0, 2])


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz"])
@pytest.mark.parametrize("kept", [0, 20, -5])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    SAVERS[name](tmp_path / name, numbered(4))
    write(tmp_path / name, (tmp_path / name).read_bytes()[:kept])
    with pytest.raises(InputError, match="cannot be read as a NumPy file"):
        load(tmp_path / name)


def test_an_lfs_pointer_is_named_as_one(tmp_path):
    with pytest.raises(InputError, match="git lfs pull"):
        load(write(tmp_path / "a.npy", "version https://git-lfs.github.com/spec/v1\n"))


def test_folders_nested_past_the_limit_are_refused(tmp_path):
    tmp_path.joinpath(*"d" * 40).mkdir(parents=True)
    with pytest.raises(InputError, match="32 levels"):
        load(tmp_path)
