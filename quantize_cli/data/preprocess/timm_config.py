"""The steps of timm's evaluation, from the `config.json` that it puts beside a model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from quantize_cli.data.preprocess.image_steps import ImageSteps, Sizing
from quantize_cli.support.files import reading

_USUAL_CROP = 0.875


def timm_steps(path: Path, config: Mapping[str, Any]) -> ImageSteps | None:
    """None for a config that is not timm's. Early ones have their settings at the top level."""
    values = config.get("pretrained_cfg", config)
    if not (isinstance(values, dict) and values.keys() >= {"input_size", "mean", "std"}):
        return None
    with reading(path, "timm's settings", ValueError, TypeError, KeyError, ArithmeticError):
        _, height, width = map(int, values["input_size"])
        share, mode = float(values.get("crop_pct") or _USUAL_CROP), values.get("crop_mode")
        high, wide = math.floor(height / share), math.floor(width / share)
        is_centred = mode in (None, "center") and high == wide
        if not (is_centred or mode == "squash") or min(high, wide, height, width) < 1:
            raise ValueError(f"a crop_mode of {mode} to {height}x{width} cannot be followed")
        sizing = Sizing("shortest", (high, 0)) if is_centred else Sizing("exact", (high, wide))
        return ImageSteps(
            (height, width),
            "crop" if is_centred else "stretch",
            high / height,
            Resampling[str(values.get("interpolation") or "bicubic").upper()],
            1 / 255,
            tuple(map(float, values["mean"])),
            tuple(map(float, values["std"])),
            sizing=replace(sizing, crop=(height, width)),
        )
