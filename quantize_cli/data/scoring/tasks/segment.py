"""Masks with a class for each pixel, and the mean IoU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from quantize_cli.data.formats.npy import open_npy
from quantize_cli.data.preprocess.configs import find_config
from quantize_cli.data.preprocess.images import SECTIONS
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.scoring.truth import Scoring, every_file, items, landing_of, members
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.support.files import reading
from quantize_cli.tasks.kinds.segment import Segment, overlaps
from quantize_cli.tasks.task import Metric

_EXPECTED = "a folder of .png or .npy masks of class numbers, each named as its picture is"
_UNLABELLED = 255
_USELESS = 0.5  # Of the pixels. A model that knows its task gets more right.


def scoring(pool: Pool, context: Context, task: Segment) -> Scoring | None:
    if (folder := context.options.labels) is None:
        return None
    files = every_file(folder, (".png", ".npy"), pool, _EXPECTED)
    config = None if context.options.preprocess == "imagenet" else find_config(context, SECTIONS)
    settings = config.values if config else {}
    is_reduced = bool(settings.get("do_reduce_labels") or settings.get("reduce_labels"))
    if is_reduced:
        context.notes.append("With do_reduce_labels, 0 in a mask is no label, and 1 is class 0.")

    def compared(found: Array, sample: Sample) -> Array:
        """On the part of the picture that the model saw, at the size of the model's input."""
        truth = _classes(files[sample.file], task.classes, is_reduced)
        landing = landing_of(sample)
        covered = [np.arange(edge.start, edge.stop) for edge in landing.covered]
        inside = [places - start for places, start in zip(covered, landing.offset, strict=True)]
        truth, found = _at(truth, inside, landing.scaled), _at(found, covered, landing.frame)
        return overlaps(truth[truth >= 0], found[truth >= 0], task.classes)

    def metric(picks: Sequence[Pick]) -> Metric:
        def areas(answers: Sequence[Feed]) -> Array:
            masks = (item.classes for item in items(task, answers, picks))
            return np.asarray(sum(map(compared, masks, members(picks))))

        def score(answers: Sequence[Feed]) -> float:
            shared, either = areas(answers)
            return float(np.sum(shared / either.clip(1)) / max(np.count_nonzero(either), 1))

        def review(answers: Sequence[Feed]) -> Metric:
            shared, either = areas(answers).sum(axis=1)
            right = 2 * shared / (shared + either or 1)
            doubt = (
                f"the float model itself gets only {right:.0%} "
                f"of the pixels in {folder} right. Check that the masks use the model's classes."
            )
            return Metric("mean IoU", score, doubt=doubt if right < _USELESS else None)

        return Metric("mean IoU", score, review=review)

    return Scoring(metric)


def _at(mask: Array, places: Sequence[Array], size: tuple[int, int]) -> Array:
    """The nearest values at these rows and columns, were the mask stretched to `size`."""
    nearest = ((2 * x + 1) * n // (2 * m) for x, n, m in zip(places, mask.shape, size, strict=True))
    return np.asarray(mask[np.ix_(*nearest)])


def _classes(path: Path, count: int, is_reduced: bool) -> Array:
    """-1 where a pixel has no label."""
    with reading(path, "a mask", ValueError, SyntaxError, Image.DecompressionBombError):
        if path.suffix.lower() == ".npy":
            mask = np.squeeze(open_npy(path)[...])
        else:
            with Image.open(path, formats=["PNG"]) as image:
                mask = np.asarray(image)
        if mask.ndim == 3 and (mask[..., :3] == mask[..., :1]).all():
            mask = mask[..., 0]
        if mask.ndim != 2:
            raise ValueError("it has colours, where each pixel should be a class number")
    mask = mask.astype(int)
    if is_reduced:
        mask = np.where(mask == _UNLABELLED, -1, mask - 1)
    elif count == 2 and not (mask == 1).any():  # Drawn in black and white.
        return (mask > _UNLABELLED // 2).astype(int)
    mask = np.where((mask == _UNLABELLED) & (count <= _UNLABELLED + 1), -1, mask)
    if mask.max() >= count:
        raise InputError(
            f"{path}: holds class {mask.max()}, but the model's classes count from 0 to "
            f"{count - 1}. Use those, and {_UNLABELLED} for a pixel with no label."
        )
    return mask
