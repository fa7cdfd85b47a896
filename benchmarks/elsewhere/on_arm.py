"""Runs under the emulator: replaces each feed in a folder with the model's outputs."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

model, folder, optimized = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.log_severity_level, options.optimized_model_filepath = 4, optimized
session = onnxruntime.InferenceSession(model, options)
for path in sorted(Path(folder).glob("*.npz")):
    np.savez(path, *session.run(None, dict(np.load(path))))
