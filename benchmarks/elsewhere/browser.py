"""onnxruntime-web in headless Chromium, on a page that is served from this machine."""

import http.server
import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workspace import ROOT
from quantize_cli.numerics.tensors import Array, Feed

LIBRARY = ROOT / ".venv/runtimes/web/node_modules/onnxruntime-web/dist"
FLAGS = (
    "--headless --no-sandbox --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update "
    "--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader"
)
LIMIT_S = 600


class InBrowser(NamedTuple):
    outputs: list[list[Array]]
    milliseconds: list[float]
    """For the first feed, in each round. The models take turns."""


def run(
    models: Sequence[Path], feeds: Sequence[Feed], rounds: int = 0, provider: str = "wasm"
) -> list[InBrowser]:
    answers: queue.Queue[Any] = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self) -> None:
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        site = Path(name)
        shutil.copyfile(Path(__file__).with_name("page.html"), site / "index.html")
        (site / "ort").symlink_to(LIBRARY)
        for number, model in enumerate(models):
            (site / f"{number}.onnx").symlink_to(model.resolve())
        tensors = [
            {k: [x.dtype.name, x.ravel().tolist(), x.shape] for k, x in f.items()} for f in feeds
        ]
        job = {"models": len(models), "feeds": tensors, "rounds": rounds, "provider": provider}
        (site / "job.json").write_text(json.dumps(job))
        address = "127.0.0.1", 0
        with http.server.ThreadingHTTPServer(address, partial(Handler, directory=name)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            page = f"http://127.0.0.1:{server.server_port}/"
            command = ["chromium", *FLAGS.split(), f"--user-data-dir={site / 'profile'}", page]
            with subprocess.Popen(
                command, stderr=subprocess.DEVNULL, start_new_session=True
            ) as tab:
                try:
                    answer = answers.get(timeout=LIMIT_S)
                finally:
                    os.killpg(tab.pid, signal.SIGKILL)
                    server.shutdown()
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return [
        InBrowser([[np.array(y, float).reshape(shape) for y, shape in x] for x in outputs], times)
        for outputs, times in answer
    ]
