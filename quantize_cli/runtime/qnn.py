"""Qualcomm's provider, which is a plugin. On x86 it simulates the device."""

import functools
import importlib.util
from typing import Any

import onnxruntime as ort

from quantize_cli.errors import InputError

QNN = "QNNExecutionProvider"


def require_qnn() -> None:
    if importlib.util.find_spec("onnxruntime_qnn") is None or not _devices():
        raise InputError(
            "--provider qnn needs Qualcomm's plugin, on Windows or Linux. "
            "Install it with `pip install onnxruntime-qnn`."
        )


def use_qnn(options: ort.SessionOptions) -> list[str] | None:
    """Returns the providers to name, of which there are none: the options hold the device."""
    import onnxruntime_qnn

    settings = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
    }
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(_devices()[:1], settings)
    return None


@functools.cache
def _devices() -> list[Any]:
    import onnxruntime_qnn

    if all(device.ep_name != QNN for device in ort.get_ep_devices()):  # Or the caller has done it.
        ort.register_execution_provider_library(QNN, onnxruntime_qnn.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == QNN]
