"""Feeds that no sample is, made from samples: batches, other lengths, and a chat's second turn.

A model need not accept any of them. Callers find out by running it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from quantize_cli.drivers.decoder import is_cache, present_of
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

Specs = Mapping[str, TensorSpec]

_TIME = re.compile("seq|time|len|frame|step|token", re.IGNORECASE)
_PLACES = ("position_ids", "cache_position")
_MASKS = ("attention_mask", "decoder_attention_mask")
_SECOND_TURN, _SHORT = 4, 24  # Tokens.


def batch_axis(spec: TensorSpec, values: Array) -> int | None:
    free = _free_axes(spec, values)
    named = (axis for axis in free if "batch" in _symbol(spec, axis).lower())
    others = [axis for axis in free if not _TIME.search(_symbol(spec, axis)) and values.ndim > 1]
    lone = (axis for axis in others if values.shape[axis] == 1)
    return next(named, next(lone, 0 if 0 in others else None))


def is_free(feed: Feed, specs: Specs) -> bool:
    return any(_free_axes(specs[name], x) for name, x in feed.items() if name in specs)


def cut_alike(first: Feed, second: Feed) -> tuple[Feed, Feed]:
    """Each array with the shape that the two have in common."""
    common = {
        name: tuple(map(slice, np.minimum(x.shape, second[name].shape).astype(int)))
        for name, x in first.items()
    }
    one, other = (
        {n: np.array(feed[n][cut]) for n, cut in common.items()} for feed in (first, second)
    )
    return one, other


def batched(first: Feed, second: Feed, specs: Specs) -> Feed | None:
    axes = {name: batch_axis(specs[name], x) for name, x in first.items() if name in specs}
    joined = {n: np.concatenate([first[n], second[n]], a) for n, a in axes.items() if a is not None}
    return first | joined if joined else None


def padded(batch: Feed, on_the_left: bool) -> Feed | None:
    """With a third of the last row's tokens masked."""
    mask = batch.get("attention_mask")
    if mask is None or mask.ndim != 2 or mask.shape[1] < 3 or not mask.all():
        return None
    mask, count = mask.copy(), mask.shape[1] // 3
    mask[-1, slice(count) if on_the_left else slice(-count, None)] = 0
    return batch | {"attention_mask": mask}


def lengths_of(feed: Feed, specs: Specs) -> Iterator[dict[str, int]]:
    """For each free size other than the batch: the inputs that share it, and its axis in each."""
    groups: dict[tuple[int, int], dict[str, int]] = {}
    for name in (name for name in feed if name in specs and feed[name].size):
        values, spec = feed[name], specs[name]
        seen: list[int] = []
        for axis in _free_axes(spec, values):
            if axis != batch_axis(spec, values) and not is_cache(name):
                size = values.shape[axis]
                groups.setdefault((size, seen.count(size)), {})[name] = axis
                seen.append(size)
    yield from groups.values()


def resized(feed: Feed, axes: Mapping[str, int], length: int) -> Feed:
    """Cut, or repeated from its start. Positions go on counting."""
    changed = dict(feed)
    for name, axis in axes.items():
        values = feed[name]
        changed[name] = values.take(np.arange(length) % values.shape[axis], axis)
        if name in _PLACES and axis == values.ndim - 1:
            changed[name] = values[..., :1] + np.arange(length, dtype=values.dtype)
    return changed


def shortened(feed: Feed, specs: Specs) -> Feed:
    for axes in lengths_of(feed, specs):
        name, axis = next(iter(axes.items()))
        feed = resized(feed, axes, min(feed[name].shape[axis], _SHORT))
    return feed


def later_steps(prompt: Feed, run: Callable[[Feed], Feed | None]) -> list[Feed]:
    """For a prompt with an empty cache: calls that add its last tokens to that of its first."""
    caches, length = (
        [x for x in prompt if is_cache(x)],
        prompt.get("input_ids", np.zeros(0)).shape[-1],
    )
    count = min(_SECOND_TURN, length // 2)
    timed = [x for x in ("input_ids", *_PLACES, *_MASKS) if x in prompt]
    if not (caches and count) or any(prompt[name].shape[-1] != length for name in timed):
        return []
    start = prompt | {name: prompt[name][..., :-count] for name in timed}
    outputs = run(start) or {}
    if any(present_of(name) not in outputs for name in caches):
        return []
    # Only the first of them is run, so the others need no cache of their own.
    step = _with_longer_masks(start | {name: outputs[present_of(name)] for name in caches}, 1)
    each = [name for name in timed if name not in _MASKS]
    return [step | {x: prompt[x][..., [index]] for x in each} for index in range(-count, 0)]


def is_step(feed: Feed) -> bool:
    """Whether it adds one token to a cache."""
    is_cached = any(is_cache(name) and x.size for name, x in feed.items())
    return is_cached and "input_ids" in feed and feed["input_ids"].shape[-1] == 1


def second_turn(steps: Sequence[Feed]) -> Feed:
    """One call that does what these steps do one by one."""
    names = (name for name in ("input_ids", *_PLACES) if name in steps[0])
    joined = {name: np.concatenate([step[name] for step in steps], -1) for name in names}
    return _with_longer_masks(steps[0] | joined, len(steps) - 1)


def _with_longer_masks(feed: Feed, more: int) -> Feed:
    masks = (name for name in _MASKS if name in feed and feed[name].ndim == 2)
    return feed | {x: np.pad(feed[x], ((0, 0), (0, more)), constant_values=1) for x in masks}


def _free_axes(spec: TensorSpec, values: Array) -> Sequence[int]:
    shape = spec.shape if spec.shape is not None else (None,) * values.ndim
    return [axis for axis, size in enumerate(shape) if not (isinstance(size, int) and size >= 0)]


def _symbol(spec: TensorSpec, axis: int) -> str:
    return str(spec.shape[axis] if spec.shape else "")
