"""Names on the hub, against a mock of it on this machine."""

import hashlib
import http.server
import json
import socket
import sys
import threading
from pathlib import Path

import pytest

import quantize_cli
from quantize_cli import InputError
from tests.models import folders

COMMIT, OLDER = "a" * 40, "b" * 40
UNWANTED = "model_q4.onnx", "model.safetensors", "modeling.py", "pytorch_model.bin", "other/x.json"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(path := self.path.partition("?")[0])
        parts = path.removeprefix("/api/models").split("/")[1:]
        name, revision = "/".join(parts[:2]), (parts[3:] or ["main"])[0]
        files, commit = (
            self.server.repositories.get(name),
            {"main": COMMIT, "v1": OLDER}.get(revision, revision),
        )
        if files is None:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in (COMMIT, OLDER):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if path.startswith("/api"):
            siblings = [{"rfilename": x, "size": len(content)} for x, content in files.items()]
            return self.reply(
                200, {}, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
            )
        if "gated" in name:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        content = files["/".join(parts[4:])]
        self.reply(
            200, {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": commit}, content
        )

    do_HEAD = do_GET

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, run_quantize):
    source = folders.genai(tmp_path / "published")
    files = {x.name: x.read_bytes() for x in source.iterdir()} | {"config.json": b"{}"}
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked = []
    server.repositories = {
        "owner/chat-1.7B": files | dict.fromkeys(UNWANTED, b"never fetched"),
        "owner/gated": files,
        "owner/pickled": {"config.json": b"{}", "pytorch_model.bin": b""},
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(*args, port=server.server_port):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "home")}
        settings |= {
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        return run_quantize(
            *args, "--weights", "int4", "--data", "random", env=settings | {"NO_PROXY": "*"}
        )

    server.run = run
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_a_name_fetches_only_the_float_files_and_works_offline_afterwards(hub, closed_port):
    done = hub.run("owner/chat-1.7B", "--revision", "v1")
    assert done.returncode == 0, done.stderr
    assert "owner/chat-1.7B: no such path, so asking the Hugging Face hub" in done.stderr
    assert f"at commit {OLDER[:12]}" in done.stdout
    assert not [x for x in hub.asked if x.endswith(UNWANTED) or "main" in x]
    assert {x.name for x in Path("chat-1.7B.int4").iterdir()} >= {
        "model.onnx.data",
        "tokenizer.json",
    }
    again = hub.run("owner/chat-1.7B", "--revision", "v1", "--skip-existing", port=closed_port)
    assert "Skipped, up to date: owner/chat-1.7B -> chat-1.7B.int4" in again.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["owner/gated"], "is gated. Accept its terms"),
        (["owner/pickled"], "has neither ONNX files nor safetensors"),
        (["owner/chat-1.7B", "--revision", "v9"], "has no revision v9"),
        (
            ["owner/unknown", "--revision", "v1"],
            "no such path, and the Hugging Face hub offers no model of that name at revision v1",
        ),
        (["owner/offline"], "no such path, and the Hugging Face hub cannot be reached"),
    ],
)
def test_each_failure_is_one_line(args, message, hub, closed_port):
    done = hub.run(*args, "-q", port=closed_port if "offline" in args[0] else hub.server_port)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, list(Path().iterdir())) == (2, [])
    assert line.startswith(f"error: {args[0]}: {message}")


@pytest.mark.parametrize(
    "typed",
    ["./owner/chat", "owner/chat/", "owner/chat.onnx", "a/b/c", "models/chta", Path("owner/chat")],
)
def test_what_may_be_a_mistyped_path_is_never_taken_for_a_name(typed, project, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    Path("models").mkdir()
    with pytest.raises(InputError, match="no such file"):
        quantize_cli.quantize(typed)
    assert isinstance(typed, Path) or "hub" not in cli(typed).stderr.replace(str(project), "")


def test_a_missing_extra_is_named(project, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (line,) = cli("owner/chat").stderr.splitlines()
    assert line.startswith("error: owner/chat: no such path.") and '".[hub]"' in line


def test_a_path_that_exists_wins_and_takes_no_revision(project, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    folders.genai(Path("owner/chat"))
    assert cli("inspect", "owner/chat").returncode == 0
    assert "--revision is for a Hugging Face name" in cli("owner/chat", "--revision", "v1").stderr
