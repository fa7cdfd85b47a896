import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest

from quantize_cli.graph.draws import draws_numbers, with_fixed_draws
from quantize_cli.runtime.session import Machine, Session


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    ("node", "kind", "mean", "deviation"),
    [
        ("RandomNormalLike<mean = 3.0, scale = 2.0>(x)", "float", 3, 2),
        ("RandomNormal<shape = [100, 100]>()", "float", 0, 1),
        ("RandomUniformLike<low = -1.0, high = 5.0>(x)", "float", 2, 3**0.5),
        ("RandomUniform<shape = [100, 100], dtype = 11>()", "double", 0.5, 12**-0.5),
        ("Bernoulli(x)", "float", 0.25, 3**0.5 / 4),
        ("Multinomial<sample_size = 100>(x)", "int32", 49.5, 28.87),
    ],
)
def test_fixed_draws_repeat_and_keep_their_distribution(node, kind, mean, deviation, opset):
    opset = max(opset, 15 * node.startswith("Bernoulli"))
    head = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    text = f"{head} g (float[100, 100] x) => ({kind}[100, 100] y) {{ y = {node} }}"
    model = ir.from_proto(onnx.parser.parse_model(text))
    feed = {"x": np.full((100, 100), 0.25, np.float32)}
    first, second = (Session(with_fixed_draws(model), Machine()).run(feed)["y"] for _ in "ab")
    assert np.array_equal(first, second) and draws_numbers(model)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)
