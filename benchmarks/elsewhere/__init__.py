"""Runs a file on the runtimes that users ship to. It shares no code with the tool.

`.ci/runtimes` installs them. Each function gives the outputs for each feed, in the model's order.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.elsewhere import browser
from benchmarks.workspace import ROOT, FeedFolder, write_feeds
from quantize_cli.numerics.tensors import Array, Feed

ARM = ROOT / ".venv/runtimes/arm"
VULKAN = ROOT / ".venv/runtimes/vulkan"
_NEOVERSE_N1 = """\
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1
"""
_FIRST_EVALUATED = 19  # onnx's evaluator has no older DequantizeLinear.
Outputs = list[list[Array]]


def qnn(model: Path, feeds: Sequence[Feed]) -> Outputs:
    import onnxruntime
    import onnxruntime_qnn

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    options.add_provider_for_devices([_htp()], settings | {"offload_graph_io_quantization": "0"})
    session = onnxruntime.InferenceSession(model, options)
    return [session.run(None, feed) for feed in feeds]


@functools.cache
def _htp() -> Any:
    import onnxruntime
    import onnxruntime_qnn

    def found() -> list[Any]:
        return [x for x in onnxruntime.get_ep_devices() if x.ep_name == onnxruntime_qnn.EP_NAME]

    if not found():
        library = onnxruntime_qnn.get_library_path()
        onnxruntime.register_execution_provider_library(onnxruntime_qnn.EP_NAME, library)
    return found()[0]


def arm(model: Path, feeds: Sequence[Feed], optimized: Path | None = None) -> Outputs:
    """`optimized` gets the graph with the kernels that the runtime picked."""
    with tempfile.TemporaryDirectory() as name:
        write_feeds(folder := Path(name), feeds)
        emulator = ["qemu-aarch64", "-L", _arm_root(folder), "-cpu", "neoverse-n1"]
        script = [ARM / "bin/python3.11", Path(__file__).with_name("on_arm.py")]
        settings = {"PYTHONPATH": str(ARM / "packages"), "ORT_DISABLE_TELEMETRY": "1"}
        command = [*emulator, *script, model, folder, optimized or ""]
        subprocess.run(command, env=settings | {"PATH": "/usr/bin"}, check=True)
        return [list(answer.values()) for answer in FeedFolder(folder)]


def _arm_root(folder: Path) -> Path:
    """The runtime reads /proc/cpuinfo as it loads, and crashes on that of an x86 processor."""
    (root := folder / "root").joinpath("proc").mkdir(parents=True)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    cores = (f"processor\t: {number}\n{_NEOVERSE_N1}\n" for number in range(os.cpu_count() or 1))
    (root / "proc/cpuinfo").write_text("".join(cores))
    return root


def openvino(model: Path, feeds: Sequence[Feed]) -> Outputs:
    import openvino

    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [[np.array(y) for y in compiled(feed).to_tuple()] for feed in feeds]


def web(model: Path, feeds: Sequence[Feed]) -> Outputs:
    return browser.run([model], feeds)[0].outputs


def webgpu(model: Path, feeds: Sequence[Feed]) -> Outputs:
    with tempfile.TemporaryDirectory() as name:
        write_feeds(folder := Path(name), feeds)
        settings = {
            "VK_ICD_FILENAMES": str(next(VULKAN.glob("share/vulkan/icd.d/lvp*.json"))),
            "LD_LIBRARY_PATH": str(VULKAN / "lib"),
            "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-P", Path(__file__).with_name("on_webgpu.py"), model, folder]
        subprocess.run(command, env=os.environ | settings, check=True)
        return [list(answer.values()) for answer in FeedFolder(folder)]


HAS_WEBGPU = VULKAN.is_dir() and importlib.util.find_spec("onnxruntime_ep_webgpu") is not None


def reference(model: Path, feeds: Sequence[Feed]) -> Outputs:
    import onnx
    from onnx.reference import ReferenceEvaluator

    from benchmarks.elsewhere.halves import WIDE_SUMS

    loaded = onnx.load(model)
    if next(x.version for x in loaded.opset_import if not x.domain) < _FIRST_EVALUATED:
        loaded = onnx.version_converter.convert_version(loaded, _FIRST_EVALUATED)
    evaluator = ReferenceEvaluator(loaded, new_ops=WIDE_SUMS)
    return [list(evaluator.run(None, feed)) for feed in feeds]


class RealRuntime(NamedTuple):
    run: Callable[[Path, Sequence[Feed]], Outputs]
    is_installed: bool


RUNTIMES = {
    "qnn": RealRuntime(qnn, importlib.util.find_spec("onnxruntime_qnn") is not None),
    "arm": RealRuntime(arm, (ARM / "packages").is_dir() and bool(shutil.which("qemu-aarch64"))),
    "openvino": RealRuntime(openvino, importlib.util.find_spec("openvino") is not None),
    "web": RealRuntime(web, browser.LIBRARY.is_dir() and bool(shutil.which("chromium"))),
    "tensorrt": RealRuntime(reference, True),  # It needs a GPU, so onnx's own evaluator stands in.
}
