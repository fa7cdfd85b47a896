"""Shorthand for describing a model's inputs and loading data for them."""

from functools import partial

import numpy as np

from quantize_cli.data.load import context_for, divided, open_pools
from quantize_cli.numerics.tensors import TensorSpec
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import resolve
from quantize_cli.tasks.labels.choose import choose_scoring


def spec(name, *shape, dtype="float32"):
    return TensorSpec(name, np.dtype(dtype), shape)


ROW = (spec("x", "batch", 3),)


def load(data, inputs=ROW, *, eval_data=None, model=None, outputs=(), **options):
    context = context_for(inputs, outputs, resolve(Options(**options)).data, model)
    return divided(
        open_pools(data, eval_data, context), partial(choose_scoring, None), has_task=False
    )


def numbered(count, start=0):
    """Rows of three values, each filled with its own number."""
    return np.arange(start, start + count, dtype=np.float32)[:, None].repeat(3, axis=1)


def numbers(feeds):
    return [int(feed["x"].flat[0]) for feed in feeds]


def said(samples):
    return " ".join(samples.notes + samples.warnings)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
