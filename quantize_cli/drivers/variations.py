"""Feeds that no sample is, made from samples: batches, other lengths, and a chat's second turn.

A model need not accept any of them. Callers find out by running it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantize_cli.drivers.decoder import is_cache, present_of
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

Specs = Mapping[str, TensorSpec]

_TIME = re.compile("seq|time|len|frame|step|token", re.IGNORECASE)
_PLACES = ("position_ids", "cache_position")
_MASKS = ("attention_mask", "decoder_attention_mask")
_SECOND_TURN = 5  # Tokens.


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


def next_step(prompt: Feed, outputs: Feed) -> Feed | None:
    """The call that adds a token to the cache that a prompt has filled."""
    caches = [name for name in prompt if is_cache(name)]
    if "input_ids" not in prompt or not caches or any(present_of(x) not in outputs for x in caches):
        return None
    step = prompt | {name: outputs[present_of(name)] for name in caches}
    step |= {name: prompt[name][..., -1:] + 1 for name in _PLACES if name in prompt}
    return _with_longer_masks(step | {"input_ids": prompt["input_ids"][..., -1:]}, 1)


def second_turn(step: Feed) -> Feed | None:
    """From a call that adds one token to a cache, one that adds several."""
    ids = step.get("input_ids")
    if (
        ids is None
        or ids.shape[-1] != 1
        or not any(is_cache(n) and x.size for n, x in step.items())
    ):
        return None
    axes = {name: step[name].ndim - 1 for name in ("input_ids", *_PLACES) if name in step}
    return _with_longer_masks(resized(step, axes, _SECOND_TURN), _SECOND_TURN - 1)


def _with_longer_masks(feed: Feed, more: int) -> Feed:
    masks = (name for name in _MASKS if name in feed and feed[name].ndim == 2)
    return feed | {x: np.pad(feed[x], ((0, 0), (0, more)), constant_values=1) for x in masks}


def _free_axes(spec: TensorSpec, values: Array) -> Sequence[int]:
    shape = spec.shape if spec.shape is not None else (None,) * values.ndim
    return [axis for axis, size in enumerate(shape) if not (isinstance(size, int) and size >= 0)]


def _symbol(spec: TensorSpec, axis: int) -> str:
    return str(spec.shape[axis] if spec.shape else "")
