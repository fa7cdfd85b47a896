"""Runs beside a software Vulkan: replaces each feed in a folder with the model's outputs."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import onnxruntime_ep_webgpu as plugin

model, folder = sys.argv[1:]
onnxruntime.set_default_logger_severity(4)
onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.get_ep_name()]
options = onnxruntime.SessionOptions()
options.add_provider_for_devices(devices[:1], {})
session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
assert session.get_providers()[0] == plugin.get_ep_name()
halves = {x.name for x in session.get_inputs() if "float16" in x.type}
for path in sorted(Path(folder).glob("*.npz")):
    feed = {
        name: x.astype(np.float16) if name in halves else x for name, x in np.load(path).items()
    }
    np.savez(path, *session.run(None, feed))
