"""Joining samples: side by side for separate inputs, and into a batch of fixed size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.sample_ids import hash_text
from quantize_cli.data.shaping.conform import fits, fixed_batch, shape_error, show_shape
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.lazy import Lazy


def side_by_side(columns: Mapping[str, Sequence[Sample]]) -> Sequence[Sample]:
    """Pair up the samples of several sources. A source with one sample serves them all."""
    longest = max(columns.values(), key=len)
    if len(columns) == 1:
        return longest
    if any(len(column) not in (1, len(longest)) for column in columns.values()):
        counts = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(
            f"The inputs have different numbers of samples: {counts}. "
            "Give each the same number, or a single one to use throughout."
        )

    def sample(index: int) -> Sample:
        parts = [column[index % len(column)] for column in columns.values()]
        return replace(
            longest[index],
            read=lambda: {name: array for part in parts for name, array in part.read().items()},
            digest=lambda: hash_text(*sorted(part.identity() for part in parts)),
        )

    return Lazy(len(longest), sample)


def fill_batches(samples: Sequence[Sample], context: Context) -> Sequence[Sample]:
    """Where the model takes exactly N rows and the samples are single rows, join them by N."""
    fixed = [spec for spec in context.inputs if fixed_batch(spec) > 1]
    if not fixed or context.sequences:
        return samples
    first = samples[0].read()
    short = [spec for spec in fixed if not fits(first[spec.name].shape, spec)]
    size = fixed_batch(short[0]) if short else 1
    if size > 1:
        context.notes.append(f"The model's batch is fixed, so each sample holds {size} rows.")
    if len(samples) % size:
        context.notes.append("The last batch was filled by repeating its own rows.")

    def sample(index: int) -> Sample:
        parts = tuple(samples[index * size : (index + 1) * size])
        joined = replace(parts[0], read=lambda: _join(parts, size, context.inputs))
        if size == 1:
            return joined
        return replace(joined, parts=parts, digest=lambda: hash_text(*map(Sample.identity, parts)))

    return Lazy(-(-len(samples) // size), sample)


def _join(parts: Sequence[Sample], size: int, inputs: Sequence[TensorSpec]) -> Feed:
    feeds = [part.read() for part in parts]
    feed = dict(feeds[0])  # With any optional inputs.
    for spec in inputs:
        rows = [feeds[index % len(feeds)][spec.name] for index in range(size)]
        if any(row.shape != rows[0].shape for row in rows):
            shapes = ", ".join(dict.fromkeys(show_shape(row.shape) for row in rows))
            raise InputError(
                f"{parts[0].where}: this and the next samples ({shapes}) cannot share the model's "
                f"fixed batch of {size}. Give them one shape, for instance with --input-shape."
            )
        feed[spec.name] = _join_rows(rows, spec)
        if not fits(feed[spec.name].shape, spec):
            raise shape_error(rows[0].shape, spec, parts[0].where)
    return feed


def _join_rows(rows: Sequence[Array], spec: TensorSpec) -> Array:
    shape = rows[0].shape
    batched = shape[:1] == (1,) and fits((len(rows), *shape[1:]), spec)
    return np.concatenate(rows) if batched else rows[0]
