"""Forms that suit onnxruntime's CPU kernels. They use standard operators only."""
