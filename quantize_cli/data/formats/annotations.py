"""The boxes of COCO JSON and of YOLO text files."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantize_cli.data.formats.numbers import parse_number
from quantize_cli.data.formats.text_files import numbered_lines, read_text
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array
from quantize_cli.support.files import read_limited, reading

MAX_COCO_BYTES = 512 << 20
_SLACK = 0.5  # A box may stand out of its picture by this share. Beyond that it is in pixels.


class Annotation(NamedTuple):
    rows: Array
    """For each object: left, top, right, bottom, its class, and 1 if it is a crowd."""
    in_pixels: bool = False
    """Otherwise the corners are shares of the picture's width and height."""
    points: Sequence[Array] = ()
    """For each object: its outline as [points, 2], or its keypoints with whether each is seen."""


def read_coco(path: Path) -> tuple[list[tuple[str, Annotation]], dict[int, str]]:
    """Each picture's file name and objects, and each category's name."""
    content = read_limited(path, MAX_COCO_BYTES)
    with reading(path, "COCO JSON", ValueError, TypeError, ZeroDivisionError, RecursionError):
        document, rows = json.loads(content), defaultdict[object, list[list[float]]](list)
        try:
            for item in document["annotations"]:
                left, top, width, height = map(float, item["bbox"])
                kind, crowd = int(item["category_id"]), int(item.get("iscrowd", 0))
                rows[item["image_id"]].append([left, top, left + width, top + height, kind, crowd])
            pictures = [
                (str(image["file_name"]), _as_shares(rows[image["id"]], image))
                for image in document["images"]
            ]
            names = {int(x["id"]): str(x.get("name", "")) for x in document.get("categories", ())}
        except KeyError as error:
            raise ValueError(f"the key {error} is missing") from None
    return pictures, names


def _as_shares(rows: list[list[float]], image: dict[str, float]) -> Annotation:
    table = np.array(rows, float).reshape(-1, 6)
    if not (image.get("width") and image.get("height")):
        return Annotation(table, in_pixels=True)
    table[:, :4] /= [float(image["width"]), float(image["height"])] * 2
    return Annotation(table)


def read_yolo(path: Path, context: Context, keypoints: int = 0) -> Annotation:
    """A line holds a class, then a centre and a size or else the points of an outline.

    So many keypoints follow the size.
    """
    rows, shapes = list[list[float]](), []
    for line, text in numbered_lines(read_text(path, context)):
        cells = re.split(r",?[\s;]+" if re.search(r"[\s;]", text) else ",", text.strip(" ;,\t"))
        numbers = [parse_number(cell.replace(",", ".")) for cell in cells]
        if text.startswith("#") or not any(cells) or (not rows and set(numbers) == {None}):
            continue  # A comment, an empty row or a header.
        kind, *values = (np.nan if number is None else number for number in numbers)
        if keypoints:
            values, joints = values[:4], _keypoints(values[4:], keypoints, f"{path}, line {line}")
        is_box, points = len(values) in (4, 5), np.array(values[: len(values) // 2 * 2])
        plausible = len(points) >= 4 and np.abs(points - 0.5).max() <= 0.5 + _SLACK
        if not (plausible and kind.is_integer() and kind >= 0):
            raise InputError(
                f"{path}, line {line}: is not a YOLO label. Expected a class number, then the "
                "centre's x and y, the width and the height, each as a share from 0 to 1."
            )
        points = points.reshape(-1, 2)
        ends = (points[0] + side * points[1] / 2 for side in (-1, 1))
        low, high = ends if is_box else (points.min(axis=0), points.max(axis=0))
        rows.append([*low, *high, kind, 0])
        box = np.array([low, [high[0], low[1]], high, [low[0], high[1]]])
        shapes.append(joints if keypoints else box if is_box else points)
    return Annotation(np.array(rows, float).reshape(-1, 6), points=shapes)


def _keypoints(values: Sequence[float], count: int, where: str) -> Array:
    if len(values) not in (2 * count, 3 * count) or not np.isfinite(values).all():
        raise InputError(
            f"{where}: has {len(values)} values after its box. The model has {count} keypoints: "
            "give each its x and y, and perhaps whether it is seen."
        )
    points = np.reshape(values, (count, -1))
    seen = points[:, 2] > 0 if points.shape[1] == 3 else points.min(axis=1) >= 0
    return np.column_stack([points[:, :2], seen])
