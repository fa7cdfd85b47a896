"""Models that are not ONNX files on this machine yet: names on the hub, and safetensors."""

import os

# huggingface_hub reads this once, when it is imported. Exporters inherit it.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
