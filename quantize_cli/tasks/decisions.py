"""What the tasks share whose answer is the likeliest of some classes, along the last axis."""

import difflib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks.task import Tally, TaskSetup

LEAST = 1e-30  # Keeps a logarithm finite.
_SUM_TOLERANCE = 0.02  # Probabilities in float16 add up to 1 within this.
_ULTRALYTICS = re.compile(r"(\d+): (['\"])(.*?)\2")


def are_probabilities(values: Array) -> bool:
    """Asked of the float model once, since a quantized Softmax need not add up to 1."""
    within = bool(values.size and values.min() >= 0 and values.max() <= 1.001)
    sums = values.sum(axis=-1, dtype=np.float64)
    return within and (values.shape[-1] == 1 or bool(np.abs(sums - 1).max() < _SUM_TOLERANCE))


def probabilities(values: Array, already: bool) -> Array:
    """A lone score becomes two classes: no and yes."""
    values = values.astype(np.float32, copy=False)
    if values.shape[-1] == 1:
        values = np.concatenate([1 - values if already else np.zeros_like(values), values], -1)
    if already:
        return values
    with np.errstate(all="ignore"):
        powers = np.exp(values - values.max(axis=-1, keepdims=True))
        powers /= powers.sum(axis=-1, keepdims=True)
    return np.asarray(powers)


def hellinger(exact: Array, found: Array) -> float:
    """The squared distance, summed over the decisions. Unlike KL, one bad row cannot swamp it."""
    with np.errstate(all="ignore"):
        gap = np.sqrt(exact) - np.sqrt(found)
        distances = np.einsum("...c,...c->...", gap, gap) / 2
    return float(np.nan_to_num(distances, nan=1, posinf=1).sum(dtype=np.float64))


def same_decisions(exact: Array, found: Array) -> Tally:
    """Of [decisions, classes]. A row in which the float model has no favourite does not count."""
    decided = exact.max(axis=-1) > exact.min(axis=-1)
    if not decided.all():
        exact, found = exact[decided], found[decided]
    same = (exact.argmax(axis=-1) == found.argmax(axis=-1)) & ~np.isnan(found[:, 0])
    return Tally(len(same), int(same.sum()), hellinger(exact, found), len(same))


def real_rows(values: Array, feed: Feed) -> list[Array]:
    """For each row of [batch, tokens, width], the tokens that its attention mask lets through."""
    masks = (x for name, x in feed.items() if "mask" in name.lower() and x.ndim == 2)
    mask = next((x for x in masks if x.shape == values.shape[:2]), None)
    if mask is None or mask.all():
        return list(values)
    return [row[kept != 0] if kept.any() else row for row, kept in zip(values, mask, strict=True)]


def token_ids(feed: Feed) -> Array | None:
    names = [name for name, x in feed.items() if x.dtype.kind in "iu" and x.ndim == 2]
    others = [name for name in names if not any(w in name for w in ("mask", "position", "type"))]
    return feed[others[0]] if others else None


def class_names(setup: TaskSetup) -> Mapping[int, str]:
    names = setup.config.get("id2label")
    if isinstance(names, dict):
        return {int(key): str(name) for key, name in names.items() if str(key).isdecimal()}
    return {int(k): name for k, _, name in _ULTRALYTICS.findall(setup.metadata.get("names", ""))}


def differing(caption: str, own: Sequence[str], other: Sequence[str]) -> Panel:
    """The pieces of `own`, with those marked that `other` lacks."""
    changes = difflib.SequenceMatcher(None, own, other, autojunk=False).get_opcodes()
    spans = (("".join(own[a:b]) or "\u2038", kind != "equal") for kind, a, b, _, _ in changes)
    return Panel(caption, spans=tuple(spans))


def divergence(exact: Array, found: Array) -> float:
    """Kullback and Leibler's, of [decisions, classes], summed over the decisions."""
    ratio = np.log((exact + LEAST) / (found + LEAST))
    return float(np.einsum("tv,tv->t", exact, ratio).sum(dtype=np.float64))
