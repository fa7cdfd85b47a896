"""Whole jobs, each quantized from flags alone and scored by code that the tool does not share."""
