import json

import numpy as np
import onnx
import pytest

from quantize_cli.audit.inspection import inspect_model
from quantize_cli.report.inspection import inspection_json, inspection_text
from quantize_cli.runtime.session import Machine
from quantize_cli.stages.load import load_model
from tests.audit.graphs import build_proto, codes, floats
from tests.report.results import AWKWARD
from tests.report.schema import validate

MATRICES = "(float[batch, 32] x) => (float[batch, 32] y)"
QUANTIZED_X = "xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)"
EACH = np.full(32, 0.01, np.float32)
LOUD = np.full((32, 32), 127, np.int8)
STATIC = f"{QUANTIZED_X} wd = DequantizeLinear<axis = 1>(w, each)  [fc] y = MatMul(xd, wd)"


def inspect(proto, target=None):
    return inspect_model(load_model(proto), Machine(), target)


def test_a_float_model_is_described():
    found = inspect(build_proto(MATRICES, "[fc] y = MatMul(x, w)", w=floats(32, 32)))
    text = inspection_text(found)
    assert found.exit_code == 0
    assert "0 of 1 weight quantized" in text
    assert "x: float32 [batch, 32]" in text
    assert "ai.onnx 21" in text
    assert "0 of 1 weighted layers run in integer kernels" in text
    assert "fc MatMul 1,024 float32 float32 MatMul (float)" in " ".join(text.split())


@pytest.mark.parametrize(
    ("body", "arrays", "expected"),
    [
        (STATIC, {"w": codes(32, 32)}, ("int8", "per channel", "uint8", False, True)),
        (
            f"""{QUANTIZED_X} wq = QuantizeLinear(w, s, z8)  wd = DequantizeLinear(wq, s, z8)
            y = Gemm(xd, wd)""",
            {"w": floats(32, 32)},
            ("int8", "per tensor", "uint8", False, True),
        ),
        (
            """xq = QuantizeLinear(x, s, z)  q = QLinearMatMul(xq, s, z, w, s, z8, s, z)
            y = DequantizeLinear(q, s, z)""",
            {"w": codes(32, 32)},
            ("int8", "per tensor", "uint8", False, True),
        ),
        (
            """xq, xs, xz = DynamicQuantizeLinear(x)  i = MatMulInteger(xq, w, xz)
            f = Cast<to = 1>(i)  both = Mul(xs, each)  y = Mul(f, both)""",
            {"w": codes(32, 32)},
            ("int8", "per channel", "uint8", True, True),
        ),
        (
            "f = Cast<to = 1>(w)  wd = Mul(each, f)  y = MatMul(x, wd)",
            {"w": LOUD},
            ("int8", "per channel", "float32", False, False),
        ),
        (
            "y = com.microsoft.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 32>(x, w, each)",
            {"w": codes(32, 1, 16).view(np.uint8)},
            ("uint4", "blocks of 32", "float32", False, False),
        ),
    ],
    ids=["q/dq", "float weight behind q/dq", "operators", "dynamic", "stored", "4 bits"],
)
def test_each_style_of_quantization_is_recognised(body, arrays, expected):
    (layer,) = inspect(build_proto(MATRICES, body, each=EACH, **arrays)).layers
    assert (layer.parameters, layer.quantized, layer.may_saturate) == (1024, True, False)
    assert expected == (
        layer.weight_type,
        layer.granularity,
        layer.activation_type,
        layer.dynamic,
        layer.integer_kernel,
    )


@pytest.mark.parametrize(
    ("scaling", "granularity"),
    [
        ("f = Cast<to = 1>(rows)  scales = Gather(each, ids)  y = Mul(f, scales)", "per row"),
        ("y = DequantizeLinear(rows, s, z8)", "per tensor"),
    ],
)
def test_a_table_is_counted_apart(scaling, granularity):
    signature, body = "(int64[3] ids) => (float[3, 8] y)", f"rows = Gather(w, ids) {scaling}"
    found = inspect(build_proto(signature, body, w=codes(32, 8), each=EACH[:, None]))
    assert [(x.weight_type, x.granularity) for x in found.layers] == [("int8", granularity)]
    assert "1 of 1 embedding tables are read as integers" in inspection_text(found)


def test_full_range_weights_are_flagged_and_fail_only_a_target_that_they_harm():
    proto = build_proto(MATRICES, STATIC, w=LOUD, each=EACH)
    assert "1 layer can saturate on x86 without VNNI: fc" in inspection_text(inspect(proto))
    assert [inspect(proto, target).exit_code for target in (None, "vnni", "cpu")] == [0, 0, 1]
    assert "vnni: meets every rule" in inspection_text(inspect(proto, "vnni"))
    assert "pair-safe" in inspection_text(inspect(proto, "cpu"))


def test_float_weights_behind_a_q_are_judged_by_their_integers():
    body = f"""{QUANTIZED_X} wq = QuantizeLinear(w, s, z8)  wd = DequantizeLinear(wq, s, z8)
        y = MatMul(xd, wd)"""
    (layer,) = inspect(build_proto(MATRICES, body, w=np.full((32, 32), 4, np.float32))).layers
    assert layer.may_saturate


def test_a_model_that_the_runtime_refuses_is_described_with_the_reason():
    body = STATIC.replace("y = MatMul(xd, wd)", "t = MatMul(xd, wd)  y = com.microsoft.Unheard(t)")
    proto = build_proto(MATRICES, body, w=codes(32, 32), each=EACH)
    found = inspect(proto)
    assert [(layer.weight_type, layer.kernel) for layer in found.layers] == [("int8", None)]
    assert "Unheard" in found.load_error
    assert found.load_error in inspection_text(found)
    assert (found.exit_code, inspect(proto, "cpu").exit_code) == (0, 1)


def test_layers_in_functions_and_with_clashing_names_each_get_a_line():
    body = "[fc] a = MatMul(x, w)  [fc] b = MatMul(a, w)  y = local.Dense(b, w)"
    proto = build_proto(MATRICES, body, w=floats(32, 32))
    proto.opset_import.add(domain="local", version=1)
    function = '<domain: "local", opset_import: ["": 21]> Dense(p, q) => (r) { r = MatMul(p, q) }'
    proto.functions.append(onnx.parser.parse_function(function))
    layers = inspect(proto).layers
    assert len({layer.name for layer in layers}) == 3
    assert [layer.kernel for layer in layers] == ["MatMul"] * 3


def test_only_our_own_metadata_is_shown_as_provenance():
    proto = build_proto(MATRICES, "y = Relu(x)")
    onnx.helper.set_model_props(proto, {"quantize.version": "9.9", "author": "someone"})
    assert inspect(proto).provenance == {"version": "9.9"}


def test_names_stay_text_and_the_json_fits_its_schema():
    proto = build_proto(MATRICES, STATIC, w=LOUD, each=EACH)
    proto.graph.node[-1].name = proto.producer_name = AWKWARD
    found = inspect(proto, "qnn")
    assert all(line.isprintable() for line in inspection_text(found).split("\n"))
    document = json.loads(inspection_json(found))
    validate(document)
    assert document["exit_code"] == 1
    assert document["inspection"]["layers"][0]["name"] == AWKWARD
