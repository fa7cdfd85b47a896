"""Drawn pictures of rotated bars, with their labels for each of the three tasks."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE = 128, 96
_COUNTS = {"train": 256, "calibration": 96, "val": 128}
_JOINTS = 17  # As a person has, so that the strict limits of COCO apply.
_COLOURS = (220, 60, 50), (50, 90, 220)
_AROUND = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2


def write_dataset(folder: Path, task: str) -> Path:
    random = np.random.default_rng(0)
    for part, count in _COUNTS.items():
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture = Image.fromarray(random.integers(90, 150, (*SIZE[::-1], 3), np.uint8))
            lines = [_bar(picture, random, left, task) for left in (32, 96)]
            picture.save(folder / f"images/{part}/{number:03}.png")
            (folder / f"labels/{part}/{number:03}.txt").write_text("\n".join(lines))
    settings = f"path: {folder}\ntrain: images/train\nval: images/val\nnames: [red, blue]\n"
    (folder / "data.yaml").write_text(settings + f"kpt_shape: [{_JOINTS}, 3]\n" * (task == "pose"))
    return folder / "data.yaml"


def _bar(picture: Image.Image, random: np.random.Generator, left: int, task: str) -> str:
    """Its keypoints lie along it."""
    kind, length, width = random.integers(2), random.uniform(30, 46), random.uniform(12, 22)
    centre = complex(left + random.uniform(-6, 6), random.uniform(28, 68))
    turn = np.exp(1j * random.uniform(-0.7, 0.7))

    def placed(points: np.ndarray) -> np.ndarray:
        moved = centre + turn * (length * points.real + 1j * width * points.imag)
        return np.column_stack([moved.real, moved.imag])

    corners = placed(_AROUND)
    ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), _COLOURS[kind])
    values = (corners := corners / SIZE).ravel()
    if task == "pose":
        joints = np.column_stack(
            [placed(np.linspace(-0.5 + 0j, 0.5, _JOINTS)) / SIZE, [2] * _JOINTS]
        )
        values = np.hstack([corners.mean(axis=0), np.ptp(corners, axis=0), joints.ravel()])
    return " ".join([str(kind), *(f"{value:.5f}" for value in values)])
