"""Python objects: arrays, mappings, iterables of feeds, and functions that give them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from quantize_cli.data.formats.npy import StoredArray
from quantize_cli.data.formats.user_code import running
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.shaping.conform import show_inputs
from quantize_cli.data.shaping.stacks import UNNAMED, Arrays, split
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.support.lazy import chain
from quantize_cli.support.scratch import ScratchFile

MAX_SPOOL_BYTES = 8 << 30


def read(source: Any, context: Context, label: str) -> Sequence[Sample]:
    if callable(source) and not isinstance(source, Iterable) and not hasattr(source, "get_next"):
        with running(label):
            source = source()
    if isinstance(source, Mapping) or hasattr(source, "__array__"):
        return split(_as_arrays(source, context, label), context, label, alone=True)
    feeds: Iterable[Arrays]
    if isinstance(source, list | tuple):
        feeds = (_as_arrays(item, context, f"{label}[{i}]") for i, item in enumerate(source))
    else:
        feeds = _spool(_iterate(source, label), context, label)
    parts: list[Sequence[Sample]] = []
    for feed in feeds:
        parts.append(split(feed, context, f"{label}[{len(parts)}]", alone=False))
    return chain(parts)


def _iterate(source: Any, label: str) -> Iterator[Any]:
    if not hasattr(source, "get_next") and (
        isinstance(source, str | bytes) or not isinstance(source, Iterable)
    ):
        raise InputError(
            f"{label}: gave {type(source).__name__}, not samples. "
            "Return or yield feeds: dictionaries from input name to array."
        )
    with running(label):
        items = None if hasattr(source, "get_next") else iter(source)
    while True:
        with running(label):
            try:
                item = source.get_next() if items is None else next(items)
            except StopIteration:
                return
        if items is None and not item:
            return
        yield item


def _spool(items: Iterator[Any], context: Context, label: str) -> list[dict[str, StoredArray]]:
    """Copy feeds to disk, since an iterator can be read only once and in order."""
    scratch = ScratchFile(".samples")
    feeds: list[dict[str, StoredArray]] = []
    with scratch.appending() as file:
        for index, item in zip(itertools.count(), items):
            if index == context.stream_limit or file.tell() > MAX_SPOOL_BYTES:
                context.notes.append(f"{label}: only its first {index:,} feeds were read.")
                break
            arrays = _as_arrays(item, context, f"{label}[{index}]")
            feeds.append({name: _append(a, file, scratch) for name, a in arrays.items()})
    return feeds


def _append(values: Array, file: IO[bytes], scratch: ScratchFile) -> StoredArray:
    stored = StoredArray(scratch, file.tell(), values.shape, values.dtype)
    file.write(values.tobytes())
    return stored


def _as_arrays(item: Any, context: Context, where: str) -> Feed:
    names = [spec.name for spec in context.inputs]
    if isinstance(item, list | tuple) and item and hasattr(item[0], "shape"):
        if len(item) != len(names):
            raise InputError(
                f"{where}: has {len(item)} items, but the model takes "
                f"{show_inputs(context.inputs)}. Give a dictionary from input name to array."
            )
        item = dict(zip(names, item, strict=True))
    with running(where):
        named = item if isinstance(item, Mapping) else {UNNAMED: item}
        return {str(name): _as_array(value) for name, value in named.items()}


def _as_array(value: Any) -> Array:
    values = np.asarray(value)
    return values.astype(str) if values.dtype == object else values
