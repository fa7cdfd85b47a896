import subprocess
import sys

from quantize_cli.support.folders import temporary_folder

HOLD = """
import pathlib, sys
from quantize_cli.support.folders import temporary_folder
with temporary_folder(pathlib.Path(sys.argv[1]), "quantize-") as folder:
    (folder / "weights").touch()
    print(flush=True)
    input()
"""


def test_a_killed_run_s_folder_is_removed_and_a_live_one_s_or_a_user_s_is_not(tmp_path):
    (tmp_path / "quantize-notes").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], **pipes) as owner:
        owner.stdout.readline()
        with temporary_folder(tmp_path, "quantize-"):
            assert len(list(tmp_path.rglob("weights"))) == 1
        owner.kill()
    with temporary_folder(tmp_path, "quantize-"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["quantize-notes"]


def test_no_writable_temporary_folder_is_bad_input(project):
    code = "import tempfile; tempfile._candidate_tempdir_list = list; import quantize_cli.cli as c"
    command = [sys.executable, "-c", f"{code}; c.main()", "model.onnx", "--data", "samples.npy"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "TMPDIR" in done.stderr) == (2, True)
