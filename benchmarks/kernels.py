"""Times each way of writing a layer on this processor, for a row of `plan/costs.py`.

python -m benchmarks.kernels
"""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import quantize_cli
from benchmarks.__main__ import describe_machine
from benchmarks.generated import write_stack
from benchmarks.workspace import Record
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.costs import per_token_values
from quantize_cli.runtime.session import Machine, Session
from quantize_cli.runtime.timing import time_interleaved

SECONDS, TOKENS, LAYERS, DECODER_WEIGHTS = 3, 128, 6, 30_000_000
Layers = Sequence[tuple[int, int, int]]
"""For each convolution: its output channels, kernel size and groups."""


def dense_costs(folder: Path, width: int) -> Record:
    write_stack(source := folder / "stack.onnx", LAYERS, width)
    feed = _noise("x0", 1, TOKENS, width)
    plain = _written(source, feed, "int8", form="ort")
    others = {}
    for precision in ("per-token", "int8-blocks", "weights"):
        layers = dict.fromkeys(plain.choices["layers"], precision)
        choices = plain.choices | {"layers": layers}
        others[precision] = _written(source, feed, precision, form="ort", choices=choices).output
    extra = {name: x - 1 for name, x in _times(plain.output, others, feed).items()}
    elementwise = extra["per-token"] * width**2 / per_token_values(width, width)
    return {"dense width": width, "extra_time": extra, "elementwise": elementwise}


def lone_row_costs(folder: Path, width: int) -> Record:
    """With as many weights as a small decoder has, so that they do not stay in the cache."""
    write_stack(source := folder / "stack.onnx", DECODER_WEIGHTS // width**2, width)
    row, many = _noise("x0", 1, 1, width), _noise("x0", 1, TOKENS, width)
    plain = _written(source, many, "int8", form="ort")
    choices = plain.choices | {"layers": dict.fromkeys(plain.choices["layers"], "int8-blocks")}
    in_blocks = _written(source, many, "blocks", form="ort", choices=choices).output
    int8, blocks = (Session(Path(x), Machine.choose()) for x in (plain.output, in_blocks))
    jobs = partial(int8.run, row), partial(blocks.run, row), partial(int8.run, many)
    times = time_interleaved(jobs, SECONDS)
    _, ratio, whole = np.median(times / times[:, :1], axis=0).tolist()
    return {"one row of width": width, "blocks over int8": ratio, "lone_row": TOKENS / whole}


def depthwise_costs(folder: Path, width: int) -> Record:
    source, feed = _convolutions(folder, width, 40, [(width, 3, width), (width, 1, 1)] * LAYERS)
    integer = _written(source, feed, "int8", form="qdq").output
    times = _times(integer, {"float": source}, feed)
    return {"intensity": (9 + width) / 4, "float time over int8's": times["float"]}


def padding_gain(folder: Path, title: str, channels: int, side: int, layers: Layers) -> Record:
    source, feed = _convolutions(folder, channels, side, layers)
    choices = _written(source, feed, "any", target="vnni").choices
    padded, plain = (
        _written(source, feed, str(x), target="vnni", choices=choices | {"padded": x}).output
        for x in (True, False)
    )
    return {"padding": title, "times as fast": _times(padded, {"": plain}, feed)[""]}


def rows(folder: Path) -> Iterator[Record]:
    yield from (dense_costs(folder, width) for width in (384, 768))
    yield lone_row_costs(folder, 768)
    yield from (depthwise_costs(folder, width) for width in (16, 32, 64, 128))
    yield padding_gain(folder, "stem", 3, 112, [(32, 3, 1), (32, 1, 1)])
    yield padding_gain(folder, "depthwise", 16, 40, [(72, 1, 1), (72, 3, 72), (16, 1, 1)] * 3)


def _convolutions(folder: Path, channels: int, side: int, layers: Layers) -> tuple[Path, Feed]:
    random, nodes, weights, inputs = np.random.default_rng(0), [], [], channels
    for i, (outputs, k, groups) in enumerate(layers):
        depth = inputs // groups
        values = random.normal(0, (2 / depth) ** 0.5 / k, (outputs, depth, k, k))
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{i}"))
        nodes += [
            helper.make_node(
                "Conv", [f"x{i}", f"w{i}"], [f"y{i}"], group=groups, pads=[k // 2] * 4
            ),
            helper.make_node("Relu", [f"y{i}"], [f"x{i + 1}"]),
        ]
        inputs = outputs
    first, last = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [1, width, side, side])
        for i, width in ((0, channels), (len(layers), inputs))
    )
    graph = helper.make_graph(nodes, "convolutions", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "convolutions.onnx")
    return folder / "convolutions.onnx", _noise("x0", 1, channels, side, side)


def _noise(name: str, *shape: int) -> Feed:
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def _written(source: Path, feed: Feed, name: str, **options: Any) -> Any:
    output = source.with_suffix(f".{name}.onnx")
    output.unlink(missing_ok=True)
    return quantize_cli.quantize(source, [feed], output=output, effort="fast", **options)


def _times(base: str, others: Mapping[str, str | Path], feed: Feed) -> dict[str, float]:
    """Each of the others' time over the base's."""
    sessions = (Session(Path(file), Machine.choose()) for file in (base, *others.values()))
    times = time_interleaved([partial(x.run, feed) for x in sessions], SECONDS)
    return dict(zip(others, np.median(times[:, 1:] / times[:, :1], axis=0).tolist(), strict=True))


if __name__ == "__main__":
    click.echo(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows(Path(scratch)):
            click.echo(json.dumps(row))
