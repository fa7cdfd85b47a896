"""Holds class labels against the float model's answers, since wrong labels hide any drop."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from quantize_cli.numerics.tensors import Array

_ABOVE_CHANCE = 0.1
"""The share of the way from chance to 100% that a model which knows its task surely gets."""
_CLEARLY_RIGHT = 0.9  # A score this high is believed, however few the samples.


def review_labels(
    readings: Mapping[str, Mapping[str, int]],
    texts: Sequence[str],
    predicted: Array,
    classes: int,
    origin: str,
) -> tuple[Mapping[str, int], str | None, str | None]:
    """The best way to read the labels, a note on that choice, and any doubt that is left."""
    truths = {name: np.array([x[text] for text in texts]) for name, x in readings.items()}
    best, *others = sorted(truths, key=lambda name: -np.mean(truths[name] == predicted))
    truth, note = truths[best], None
    if _is_near_chance(truth, predicted, classes):
        return (
            readings[best],
            None,
            (
                f"the float model itself gets only {np.mean(truth == predicted):.1%} of the labels "
                f"from {origin} right, which is near chance. {_likely_cause(truth, predicted)}"
            ),
        )
    for other in (truths[name] for name in others):
        wins, losses = (np.sum((x == predicted) & (truth != other)) for x in (truth, other))
        if (truth != other).any() and wins <= 2 * losses:
            return (
                readings[best],
                None,
                (
                    f"the names of {origin} may be class numbers or count in sorted order, and "
                    "the float model fits neither clearly. Give --labels with each file's class."
                ),
            )
        note = f"Class folders were read as {best}, which fits the float model's answers."
    if any(text.isdecimal() and int(text) != index for text, index in readings[best].items()):
        note = note or f"Class folders were read as {best}."
    return readings[best], note, None


def _is_near_chance(truth: Array, predicted: Array, classes: int) -> bool:
    """Chance is what these answers would score against the same labels in another order."""
    labelled, answered = (np.bincount(x, minlength=classes) / len(x) for x in (truth, predicted))
    chance = float(labelled @ answered) if labelled.max() < _CLEARLY_RIGHT else 1 / classes
    margin = max(_ABOVE_CHANCE * (1 - chance), 2 * math.sqrt(chance * (1 - chance) / len(truth)))
    return bool(np.mean(truth == predicted) < min(chance + margin, _CLEARLY_RIGHT))


def _likely_cause(truth: Array, predicted: Array) -> str:
    if np.mean(truth - 1 == predicted) > 0.5:
        return "The labels seem to count from 1, and the model's classes count from 0: subtract 1."
    if np.mean(truth + 1 == predicted) > 0.5:
        return "The model seems to have a background class in front of the others: add 1 to each."
    return (
        "Likely causes: the labels count from 1 or number the classes in another order, they are "
        "not in the order of the samples, or the preprocessing is not the model's."
    )
