import numpy as np
import onnx_ir as ir
import pytest

from quantize_cli.runtime.kernels import Kernel, kernels_of
from quantize_cli.runtime.session import Machine, RunError
from quantize_cli.support.scratch import ScratchFile
from tests.audit.graphs import build, codes, floats

MATRICES = "(float[4, 32] x) => (float[4, 32] y)"
IMAGES = "(float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y)"
QUANTIZED_X = "xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)"
QUANTIZED_Y = "yq = QuantizeLinear(t, s, z)  y = DequantizeLinear(yq, s, z)"
WEIGHT = "wd = DequantizeLinear(w, s, z8)"


def kernels(signature, body, **arrays):
    return kernels_of(build(signature, body, **arrays), Machine())


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        (f"t = Identity(c) {QUANTIZED_Y}", Kernel("QLinearConv", True)),
        ("y = Identity(c)", Kernel("Conv", False)),
        (f"t = Relu(c) {QUANTIZED_Y}", Kernel("FusedConv", False)),
    ],
    ids=["output quantized", "output float", "relu that the zero point cannot stand in for"],
)
def test_a_conv_is_integer_only_where_the_runtime_fuses_it(tail, expected):
    body = f"{QUANTIZED_X} {WEIGHT} [conv] c = Conv(xd, wd) {tail}"
    assert kernels(IMAGES, body, w=codes(4, 4, 1, 1)) == {"conv": expected}


def test_a_float_conv_is_found_after_batch_norm_and_relu_fold_into_it():
    body = "[conv] c = Conv(x, w)  n = BatchNormalization(c, v, v, v, v)  y = Relu(n)"
    found = kernels(IMAGES, body, w=floats(4, 4, 1, 1), v=np.ones(4, np.float32))
    assert found == {"conv": Kernel("FusedConv", False)}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{QUANTIZED_X} {WEIGHT} [fc] t = MatMul(xd, wd) {QUANTIZED_Y}", "QLinearMatMul"),
        (f"{QUANTIZED_X} {WEIGHT} [fc] y = MatMul(xd, wd)", "MatMulIntegerToFloat"),
        (f"{QUANTIZED_X} {WEIGHT} [fc] y = Gemm(xd, wd)", "QGemm"),
        (
            """xq, xs, xz = DynamicQuantizeLinear(x)  [fc] i = MatMulInteger(xq, w, xz, z8)
            f = Cast<to = 1>(i)  both = Mul(xs, s)  y = Mul(f, both)""",
            "DynamicQuantizeMatMul",
        ),
    ],
)
def test_each_integer_product_is_named(body, expected):
    assert kernels(MATRICES, body, w=codes(32, 32)) == {"fc": Kernel(expected, True)}


def test_a_float_bias_keeps_a_quantized_gemm_in_float():
    body = f"{QUANTIZED_X} {WEIGHT} [fc] y = Gemm(xd, wd, b)"
    assert kernels(MATRICES, body, w=codes(32, 32), b=floats(32)) == {"fc": Kernel("Gemm", False)}


def test_weights_stored_through_cast_and_mul_compute_in_float():
    body = "f = Cast<to = 1>(w)  wd = Mul(f, s)  [fc] t = MatMul(x, wd)  y = Add(t, b)"
    signature = "(float[2, 4, 32] x) => (float[2, 4, 32] y)"
    assert kernels(signature, body, w=codes(32, 32), b=floats(32)) == {"fc": Kernel("Gemm", False)}


@pytest.mark.parametrize(("level", "integer"), [(0, False), (4, True)])
def test_matmul_n_bits_is_integer_only_when_it_quantizes_its_input(level, integer):
    body = f"""[fc] y = com.microsoft.MatMulNBits
        <K = 32, N = 32, bits = 4, block_size = 32, accuracy_level = {level}>(x, w, scales)"""
    found = kernels(MATRICES, body, w=codes(32, 1, 16).view(np.uint8), scales=floats(32))
    assert found == {"fc": Kernel("MatMulNBits", integer)}


def test_layers_that_share_a_weight_are_told_apart():
    body = f"{QUANTIZED_X} {WEIGHT} [first] t = Gemm(xd, wd)  [second] y = Gemm(t, wd)"
    assert kernels(MATRICES, body, w=codes(32, 32)) == {
        "first": Kernel("QGemm", True),
        "second": Kernel("Gemm", False),
    }


@pytest.mark.parametrize(
    ("body", "integer"),
    [
        ("[table] rows = Gather(w, ids)  y = DequantizeLinear(rows, s, z8)", True),
        (f"{WEIGHT} [table] y = Gather(wd, ids)", False),
    ],
)
def test_a_table_is_integer_when_its_integers_are_gathered(body, integer):
    found = kernels("(int64[3] ids) => (float[3, 8] y)", body, w=codes(16, 8))
    assert found == {"table": Kernel("Gather", integer)}


def test_a_gather_from_an_activation_is_not_a_layer():
    body = "[pick] y = Gather(x, rows)"
    assert kernels(MATRICES, body, rows=np.arange(4)[::-1].copy()) == {}


def test_layers_inside_branches_are_traced():
    body = f"""y = If(flag) <
        then_branch = a() => (float[4, 32] p) {{ {QUANTIZED_X} {WEIGHT} [yes] p = Gemm(xd, wd) }},
        else_branch = b() => (float[4, 32] q) {{ [no] q = MatMul(x, v) }}>"""
    signature = "(float[4, 32] x, bool flag) => (float[4, 32] y)"
    assert kernels(signature, body, w=codes(32, 32), v=floats(32, 32)) == {
        "yes": Kernel("QGemm", True),
        "no": Kernel("MatMul", False),
    }


def test_a_layer_that_the_runtime_merges_away_is_left_out():
    body = "[one] a = MatMul(x, w)  [two] b = MatMul(x, w)  y = Mul(a, b)"
    assert list(kernels(MATRICES, body, w=floats(32, 32)).values()) == [Kernel("MatMul", False)]


def test_the_model_and_the_scratch_folder_are_left_as_they_were():
    model = build(MATRICES, "[fc] y = MatMul(x, w)", w=floats(32, 32))
    folder = ScratchFile("").path.parent
    before = ir.to_proto(model), set(folder.glob("*.[od]*"))
    kernels_of(model, Machine())
    assert (ir.to_proto(model), set(folder.glob("*.[od]*"))) == before


def test_a_refusal_by_the_runtime_names_the_model_s_own_node():
    with pytest.raises(RunError, match="culprit"):
        kernels(MATRICES, "[culprit] y = MatMul(x, w)", w=floats(5, 32))
