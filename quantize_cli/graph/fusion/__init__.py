"""For `--form ort`: plain float operators, rewritten as onnxruntime's fused ones."""
