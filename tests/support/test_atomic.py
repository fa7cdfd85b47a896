import errno
import os
import stat

import pytest

from quantize_cli.errors import InputError
from quantize_cli.support.atomic import check_writable, write_atomically


def test_a_new_file_has_ordinary_permissions_and_a_replaced_one_keeps_its_own(tmp_path):
    path, plain = tmp_path / "report.json", tmp_path / "plain"
    plain.touch()
    write_atomically(path, b"first")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    write_atomically(path, b"second")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"second", 0o640)
    assert set(tmp_path.iterdir()) == {path, plain}


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), InputError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_earlier_file_and_no_other(tmp_path, monkeypatch, fault, raised):
    def fail(_):
        raise fault

    path = tmp_path / "report.json"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_atomically(path, b"later")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (".", "is a folder"),
        ("absent/out", "there is no folder"),
        ("pipe", "a device or a pipe"),
        ("x" * 300, "cannot be written"),
    ],
    ids=["folder", "no parent", "pipe", "long name"],
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=cause):
        check_writable(tmp_path / name)
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_read_only_files_and_folders_are_refused(tmp_path):
    (tmp_path / "file").touch(0o444)
    (tmp_path / "folder").mkdir(0o555)
    with pytest.raises(InputError, match="read-only"):
        check_writable(tmp_path / "file")
    with pytest.raises(InputError, match="Permission denied"):
        check_writable(tmp_path / "folder" / "file")
