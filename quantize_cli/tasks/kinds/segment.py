"""A class for each pixel."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from quantize_cli.data.formats.npy import open_npy
from quantize_cli.data.preprocess.configs import find_config
from quantize_cli.data.preprocess.images import SECTIONS
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.support.files import reading
from quantize_cli.tasks import decisions, drawing
from quantize_cli.tasks.labels.truth import every_file, items, landing_of, members
from quantize_cli.tasks.task import Tally, Task, TaskSetup

_INDEX_CLASSES = 256  # Where the model gives indices, so that their number is not known.
_RARE = 1e-3
"""A class on a smaller share of the pixels is left out, since a few pixels would set its IoU."""
_LEAST_SIDE = 4
_EXPECTED = "a folder of .png or .npy masks of class numbers, each named as its picture is"
_UNLABELLED = 255
_USELESS = 0.5  # Of the pixels. A model that knows its task gets more right.


class PixelClasses(NamedTuple):
    classes: Array
    """[height, width]"""
    probabilities: Array | None


class Segment(Task[PixelClasses]):
    measure = "mean IoU of the masks"
    unit = "masks"
    floor = 96.0
    enough = 8
    counted = False
    small_items = False

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        expected = "scores as batch x classes x height x width, or a mask as batch x height x width"
        frame = drawing.frame_of(feed)
        self._last = any(x.shape[-3:-1] == frame != x.shape[-2:] for x in feed.values())
        name = self.first_output(answer, lambda y: self._is_map(y, frame), expected)
        self.outputs, scores = (name,), self._by_pixel(answer[name])
        self._indices = scores.dtype.kind != "f"
        self._already = not self._indices and decisions.are_probabilities(scores)
        self.classes = _INDEX_CLASSES if self._indices else max(scores.shape[-1], 2)

    def _is_map(self, values: Array, frame: tuple[int, int] | None) -> bool:
        if frame is None or values.ndim not in (3, 4) or values.dtype.kind not in "fiub":
            return False
        _, height, width, channels = self._by_pixel(values).shape
        stretch = (height / frame[0]) / (width / frame[1]) if width else 0
        one_each = values.dtype.kind == "f" or channels == 1
        return one_each and min(height, width) >= _LEAST_SIDE and 0.8 < stretch < 1.25

    def _by_pixel(self, values: Array) -> Array:
        if values.ndim == 3:
            return values[..., None]
        return values if self._last else values.transpose(0, 2, 3, 1)

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        return setup.architecture("ForSemanticSegmentation")

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        named = any(word in self.outputs[0].lower() for word in ("logit", "mask", "seg"))
        return "--task segment" if self._already or self._indices or named else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[PixelClasses]:
        scores = self._by_pixel(answer[self.outputs[0]])
        if self._indices:
            return [
                PixelClasses(x[..., 0].astype(int).clip(0, self.classes - 1), None) for x in scores
            ]
        return [
            PixelClasses(x.argmax(axis=-1), x)
            for x in decisions.probabilities(scores, self._already)
        ]

    def tally(self, exact: PixelClasses, found: PixelClasses) -> Tally:
        areas = overlaps(exact.classes, found.classes, self.classes)
        if exact.probabilities is None or found.probabilities is None:
            loss = float(exact.classes.size - areas[0].sum())
        else:
            loss = decisions.hellinger(exact.probabilities, found.probabilities)
        # A mask that is all background shows nothing of what the model would find.
        return Tally(int(exact.classes.any()), 0, loss, exact.classes.size, areas)

    def share(self, total: Tally) -> float:
        shared, either = total.extra
        common = either >= (_RARE * total.weight if self.classes > 2 else 1)
        return float(np.mean(shared[common] / either[common]))

    def panel(self, item: PixelClasses, other: PixelClasses, feed: Feed) -> Panel:
        palette = np.array([(0, 0, 0), *map(drawing.colour, range(1, self.classes))], np.uint8)
        changed = item.classes != other.classes
        colours = Image.fromarray(palette[item.classes])
        picture = drawing.shown(feed, self.setup.bgr) or drawing.fitted(colours)
        picture = Image.blend(picture, colours.resize(picture.size, Image.Resampling.NEAREST), 0.55)
        picture.paste(
            "white", mask=Image.fromarray(changed & (item.classes > 0)).resize(picture.size)
        )
        caption = f"{changed.mean():.2%} of the pixels differ. Those in this side's masks are white"
        return Panel(caption, drawing.jpeg(picture))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """The mean IoU with masks that have a class for each pixel."""
        if (folder := context.options.labels) is None:
            return None
        files = every_file(folder, (".png", ".npy"), pool, _EXPECTED)
        config = (
            None if context.options.preprocess == "imagenet" else find_config(context, SECTIONS)
        )
        settings = config.values if config else {}
        is_reduced = bool(settings.get("do_reduce_labels") or settings.get("reduce_labels"))
        if is_reduced:
            context.notes.append(
                "With do_reduce_labels, 0 in a mask is no label, and 1 is class 0."
            )

        def compared(found: Array, sample: Sample) -> Array:
            """On the part of the picture that the model saw, at the size of the model's input."""
            truth = _classes(files[sample.file], self.classes, is_reduced)
            landing = landing_of(sample)
            covered = [np.arange(edge.start, edge.stop) for edge in landing.covered]
            inside = [places - start for places, start in zip(covered, landing.offset, strict=True)]
            truth, found = _at(truth, inside, landing.scaled), _at(found, covered, landing.frame)
            return overlaps(truth[truth >= 0], found[truth >= 0], self.classes)

        def metric(picks: Sequence[Pick]) -> Metric:
            def areas(answers: Sequence[Feed]) -> Array:
                masks = (item.classes for item in items(self, answers, picks))
                return np.asarray(sum(map(compared, masks, members(picks))))

            def score(answers: Sequence[Feed]) -> float:
                shared, either = areas(answers)
                return float(np.sum(shared / either.clip(1)) / max(np.count_nonzero(either), 1))

            def review(answers: Sequence[Feed]) -> Metric:
                shared, either = areas(answers).sum(axis=1)
                right = 2 * shared / (shared + either or 1)
                doubt = (
                    f"the float model itself gets only {right:.0%} of the pixels in {folder} "
                    "right. Check that the masks use the model's classes."
                )
                return Metric("mean IoU", score, doubt=doubt if right < _USELESS else None)

            return Metric("mean IoU", score, review=review)

        return Scoring(metric)


def overlaps(first: Array, second: Array, classes: int) -> Array:
    """For each class, the pixels that have it in both masks, and those that have it in either."""
    shared, ours, theirs = (
        np.bincount(x.ravel(), minlength=classes) for x in (first[first == second], first, second)
    )
    return np.stack([shared, ours + theirs - shared])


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


TASK = Segment
