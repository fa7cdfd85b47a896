"""The scores that any model can have: top-1 from labels, or the user's own function."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantize_cli.data.formats.numbers import parse_number
from quantize_cli.data.formats.user_code import load_function, running
from quantize_cli.data.sample import Context, Metric, feeds_of
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.shaping.conform import show_inputs
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.labels.find import Labels, find_labels
from quantize_cli.tasks.labels.review import review_labels


def class_scoring(pool: Pool, context: Context) -> Scoring | None:
    if context.options.labels is None and not context.options.needs_score:
        return _unasked_top1(pool, context)
    labels = find_labels(pool, context)
    return _top1(labels, context) if labels else None


def _unasked_top1(pool: Pool, context: Context) -> Scoring | None:
    """Folders or a column need not be classes, nor a row of floats their scores."""
    classes = _class_count(context)
    try:
        labels = find_labels(pool, context) if classes else None
        if labels is None or classes is None:
            return None
        distinct = len({label for row in labels.by_sample for label in row})
        return _top1(labels, context) if labels.from_folders or 2 * distinct >= classes else None
    except InputError as error:
        context.notes.append(f"Top-1 was not measured: {error}")
        return None


def user_scoring(metric: str | Callable[..., float], pool: Pool, context: Context) -> Scoring:
    labels = find_labels(pool, context)
    function = load_function(metric) if isinstance(metric, str) else metric
    name = str(getattr(function, "__name__", "metric")).replace("<lambda>", "metric")
    label = metric if isinstance(metric, str) else f"The metric {name}"
    values = _typed({label for row in labels.by_sample for label in row}) if labels else {}
    context.notes.append(
        f"{name} is given {f'labels from {labels.origin}' if labels else 'feeds'}."
    )

    def references(picks: Sequence[Pick]) -> Sequence[Any]:
        if labels is None:
            return feeds_of([pick.sample for pick in picks])
        rows = ([values[text] for text in labels.by_sample[pick.index]] for pick in picks)
        return [row[0] if one_each else row for row in rows]

    def score(outputs: Sequence[Feed], picks: Sequence[Pick]) -> float:
        with running(label):
            result = function(outputs, references(picks))
        try:
            if not isinstance(result, str) and math.isfinite(float(result)):
                return float(result)
        except (TypeError, ValueError):
            pass
        raise InputError(f"{label}: returned {result!r:.60}. Return one finite number.")

    one_each = labels is None or all(len(row) == 1 for row in labels.by_sample)
    return Scoring(lambda picks: Metric(name, lambda outputs: score(outputs, picks)))


def _typed(texts: set[str]) -> Mapping[str, int | float | str]:
    """All as integers, or else all as floats, or else all as they are."""
    for mark in ".,":
        parsed = {text: parse_number(text, mark) for text in texts}
        numbers = {text: number for text, number in parsed.items() if number is not None}
        if len(numbers) == len(texts):
            whole = all(number.is_integer() for number in numbers.values())
            return {text: int(number) if whole else number for text, number in numbers.items()}
    return {text: text for text in texts}


def _top1(labels: Labels, context: Context) -> Scoring:
    # A map of scores, as from scikit-learn's ZipMap, has no declared shape.
    shapes = [
        spec.shape for spec in context.outputs if spec.dtype.kind == "f" or spec.shape is None
    ]
    if context.outputs and not any(shape is None or _is_class_scores(shape) for shape in shapes):
        raise InputError(
            f"{labels.origin}: top-1 needs an output with a score for each class, but the model "
            f"gives {show_inputs(context.outputs)}. Score it with --metric FILE.py:function."
        )
    readings = _readings(labels, context)

    def predictions(outputs: Sequence[Feed], picks: Sequence[Pick]) -> tuple[Array, int]:
        """The class of each labelled row, and the number of classes."""
        rows = (len(labels.by_sample[pick.index]) for pick in picks)
        found, classes = [], 0
        for output, count in zip(outputs, rows, strict=True):
            scores = _class_scores(output, count, labels)
            found.append(scores.argmax(axis=1))
            classes = scores.shape[1]
        return np.concatenate(found), classes

    def metric(picks: Sequence[Pick], index_of: Mapping[str, int]) -> Metric:
        texts = [text for pick in picks for text in labels.by_sample[pick.index]]
        truth = np.array([index_of[text] for text in texts])

        def score(outputs: Sequence[Feed]) -> float:
            predicted, classes = predictions(outputs, picks)
            _check_classes(index_of, classes, labels)
            return float(np.mean(predicted == truth))

        def review(outputs: Sequence[Feed]) -> Metric:
            predicted, classes = predictions(outputs, picks)
            usable = _within(readings, classes, labels)
            chosen, note, doubt = review_labels(usable, texts, predicted, classes, labels.origin)
            return replace(metric(picks, chosen), review=None, note=note, doubt=doubt)

        return Metric("top-1", score, review=review)

    return Scoring(lambda picks: metric(picks, next(iter(readings.values()))))


def _readings(labels: Labels, context: Context) -> dict[str, dict[str, int]]:
    """The ways to turn the labels into classes. Folders named 0 to 11 sort as 0, 1, 10, 11, 2."""
    index_of = _class_indices(labels, context)
    readings = {"their own numbers": index_of}
    in_order = {text: place for place, text in enumerate(sorted(index_of))}
    is_numbered = labels.from_folders and all(text.isdecimal() for text in index_of)
    if is_numbered and in_order != index_of and _class_count(context) in (None, len(in_order)):
        readings["their places in sorted order, as torchvision numbers them"] = in_order
    return _within(readings, _class_count(context), labels)


def _within(
    readings: Mapping[str, dict[str, int]], classes: int | None, labels: Labels
) -> dict[str, dict[str, int]]:
    """The readings that name only classes that the model has. Refuses if there is none."""
    usable = {n: x for n, x in readings.items() if classes is None or max(x.values()) < classes}
    _check_classes(next(iter((usable or readings).values())), classes, labels)
    return usable


def _is_class_scores(shape: Sequence[int | str | None]) -> bool:
    return sum(size != 1 for size in shape[1:] or shape) == 1


def _class_count(context: Context) -> int | None:
    for spec in context.outputs:
        if spec.dtype.kind == "f" and spec.shape and _is_class_scores(spec.shape):
            size = next(size for size in spec.shape[1:] or spec.shape if size != 1)
            return size if isinstance(size, int) else None
    return None


def _class_scores(output: Feed, rows: int, labels: Labels) -> Any:
    for values in output.values():
        if values.dtype.kind == "f" and _is_class_scores(values.shape):
            scores = values.reshape(len(values) if values.ndim > 1 else 1, -1)
            if len(scores) >= rows:  # A last batch may have been filled with repeats.
                return scores[:rows]
    raise InputError(
        f"{labels.origin}: top-1 needs an output with a score for each class, and the model has "
        "none. Score it with --metric FILE.py:function."
    )


def _class_indices(labels: Labels, context: Context) -> dict[str, int]:
    texts = sorted({text for row in labels.by_sample for text in row})
    numbers = _typed(set(texts))
    if all(isinstance(number, int) for number in numbers.values()):
        return {text: int(numbers[text]) for text in texts}
    declared = _declared_classes(context)
    if all(text.casefold() in declared for text in texts):
        return {text: declared[text.casefold()] for text in texts}
    matches_some = any(text.casefold() in declared for text in texts)
    if labels.from_folders and not matches_some and _class_count(context) in (None, len(texts)):
        context.notes.append(
            f"Class folders were numbered in sorted order, as torchvision and Keras do: "
            f"{texts[0]} is 0, {texts[1]} is 1."
        )
        return {text: index for index, text in enumerate(texts)}
    odd = next((t for t in texts if t.casefold() not in declared and not t.isdecimal()), texts[0])
    raise InputError(
        f"{labels.origin}: the label {odd!r} cannot be mapped to a class index. Use indices from "
        "0, put a config.json with id2label beside the model, or use --metric FILE.py:function."
    )


def _declared_classes(context: Context) -> dict[str, int]:
    """Names from config.json, less any that two classes share."""
    names = context.config("config.json").get("id2label")
    pairs = [(str(v).casefold(), k) for k, v in names.items()] if isinstance(names, dict) else []
    last, first = dict(pairs), dict(reversed(pairs))
    return {name: int(key) for name, key in last.items() if first[name] == key and key.isdecimal()}


def _check_classes(index_of: Mapping[str, int], count: int | None, labels: Labels) -> None:
    for text, index in index_of.items():
        if index < 0 or (count is not None and index >= count):
            classes = "the model's classes count from 0" + (f" to {count - 1}" if count else "")
            hint = "They seem to count from 1. " * (index == count and min(index_of.values()) > 0)
            raise InputError(
                f"{labels.origin}: the label {text!r} is class {index}, but {classes}. "
                f"{hint}Use the model's own class indices."
            )
