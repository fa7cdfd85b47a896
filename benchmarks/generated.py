"""Models with random weights: residual stacks of any depth and width, and an LSTM."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.hub_feeds import Feeds

NODES_PER_BLOCK = 4


def write_stack(path: Path, blocks: int, width: int) -> None:
    """x + relu(x @ w + b), over and over. Weights are streamed to a file beside the model."""
    random = np.random.default_rng(0)
    gain = 1 / (blocks * np.sqrt(width))  # keeps activations bounded at any depth
    nodes, weights = [], []
    data = path.with_suffix(".onnx.data")
    with data.open("wb") as file:
        for i in range(blocks):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=(width, width))
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": data.name, "offset": file.tell(), "length": 4 * width * width}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            (random.standard_normal((width, width), np.float32) * np.float32(gain)).tofile(file)
            bias = np.float32(gain) * random.standard_normal(width, np.float32)
            weights += [weight, numpy_helper.from_array(bias, f"b{i}")]
            nodes += [
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]),
                helper.make_node("Add", [f"product{i}", f"b{i}"], [f"sum{i}"]),
                helper.make_node("Relu", [f"sum{i}"], [f"branch{i}"]),
                helper.make_node("Add", [f"x{i}", f"branch{i}"], [f"x{i + 1}"]),
            ]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["batch", "length", width])
        for i in (0, blocks)
    )
    graph = helper.make_graph(nodes, "stack", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)


def write_lstm(path: Path, width: int) -> None:
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(random.normal(0, width**-0.5, (1, 4 * width, width)).astype("f"), x)
        for x in "wr"
    ]
    node = helper.make_node("LSTM", ["x0", "w", "r"], ["y"], hidden_size=width)
    x = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [100, 1, width])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [100, 1, 1, width])
    graph = helper.make_graph([node], "lstm", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)


def noise(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    sizes = zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 8, 0), strict=True)
    shape = [size.dim_value or usual for size, usual in sizes]
    random = np.random.default_rng(1)
    feeds = [{"x0": x} for x in random.standard_normal((sum(counts), *shape), np.float32)]
    return Feeds(feeds[: counts[0]], feeds[counts[0] :])
