"""Float-to-float rescaling that makes tensors easier to quantize."""
