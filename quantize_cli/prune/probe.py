"""The real shape of every tensor, from running the model at two sizes.

Inferred shapes have too many gaps in exported transformers. Two sizes tell apart the axes that one
would confuse, such as a batch of one and a broadcast.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.driver import Driver
from quantize_cli.graph.edit import Builder, input_specs, name_of
from quantize_cli.graph.parts import is_joined
from quantize_cli.numerics.tensors import Feed, TensorSpec
from quantize_cli.runtime.session import Machine, RunError, Session

Dim: TypeAlias = tuple[int, ...]
"""The size of one axis in each run."""
Dims: TypeAlias = tuple[Dim, ...]

_OTHER_SIZES = {0: (2, 3), 1: (11, 13)}
"""For the batch and length axes: a size to try, and a second if the feed has the first."""


@dataclass(frozen=True)
class Probe:
    shapes: dict[str, Dims]
    outputs: Sequence[Feed]
    """For each run. The first is on the given feed."""
    batch: Dim

    def dims(self, value: ir.Value | None) -> Dims | None:
        if value is not None and value.const_value is not None:
            return tuple((size,) * len(self.outputs) for size in value.const_value.shape.numpy())
        return None if value is None else self.shapes.get(name_of(value))


def probe_model(model: ir.Model, feed: Feed, machine: Machine) -> Probe:
    session, shape_names = _shape_session(model, machine)
    feeds, runs = [feed], [session.run(feed)]
    for other in _resized_feeds(feed, input_specs(model)):
        with contextlib.suppress(RunError):  # an axis may be declared dynamic and not be so
            runs.append(session.run(other))
            feeds.append(other)
            break
    shapes = {
        name: tuple(zip(*(run[shape].tolist() for run in runs), strict=True))
        for name, shape in shape_names.items()
        if len({run[shape].size for run in runs}) == 1
    }
    outputs = [{name_of(v): run[name_of(v)] for v in model.graph.outputs} for run in runs]
    batch = tuple(next((len(x) for x in one.values() if x.ndim), 1) for one in feeds)
    return Probe(shapes, outputs, batch)


def probe_job(model: ir.Model, sample: Feed, driver: Driver) -> Probe:
    """Of every file that the sample's calls reach, under the names that `model` has."""
    (calls,), shapes, batch = driver.first_calls(model, [sample]), dict[str, Dims](), (1, 1)
    for stem, part in driver.parts(model).items():
        if calls[stem] and isinstance(part, ir.Model):
            own = probe_model(part, calls[stem][0], driver.machine)
            twice = {n: tuple((x[0], x[-1]) for x in dims) for n, dims in own.shapes.items()}
            shapes |= {f"{stem}/{n}": x for n, x in twice.items() if is_joined(model)} | twice
            batch = own.batch[0], own.batch[-1]
    return Probe(shapes, ({}, {}), batch)


def _shape_session(model: ir.Model, machine: Machine) -> tuple[Session, dict[str, str]]:
    tapped = model.clone()
    graph, builder = tapped.graph, Builder(tapped)
    shape_names = {}
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.name and _is_tensor(value):
            shape = builder.op("Shape", value)
            shape.type = ir.TensorType(ir.DataType.INT64)
            graph.outputs.append(shape)
            shape_names[value.name] = name_of(shape)
    return Session(tapped, machine, "none"), shape_names


def _is_tensor(value: ir.Value) -> bool:
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    producer = value.producer()
    return producer is None or "Sequence" not in producer.op_type


def _resized_feeds(feed: Feed, specs: Sequence[TensorSpec]) -> Iterator[Feed]:
    """The feed with another batch size and length, then with only one of the two changed."""
    for axes in ((0, 1), (0,), (1,)):
        resized = dict(feed)
        for spec in specs:
            for axis in axes:
                if _can_resize(spec, axis) and feed[spec.name].size:
                    first, second = _OTHER_SIZES[axis]
                    size = second if feed[spec.name].shape[axis] == first else first
                    resized[spec.name] = resized[spec.name].take(np.arange(size), axis, mode="wrap")
        if any(resized[name] is not feed[name] for name in feed):
            yield resized


def _can_resize(spec: TensorSpec, axis: int) -> bool:
    if spec.shape is None or axis >= len(spec.shape) or isinstance(spec.shape[axis], int):
        return False
    return axis == 0 or len(spec.shape) <= 3  # axis 1 of a picture is not a length
