import numpy as np
import onnx_ir as ir
import pytest

from quantize_cli.audit.checks import Subject
from quantize_cli.audit.rules import RULES, broken_rules, violations
from quantize_cli.plan.targets import TARGETS
from tests.audit.graphs import build, codes, floats

IMAGES = "(float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y)"
MATRICES = "(float[4, 4] x) => (float[4, 4] y)"
INT4 = ir.DataType.INT4.numpy()
ARRAYS = {
    "w": codes(4, 4, 1, 1),
    "m": codes(4, 4),
    "loud": np.full((4, 4, 1, 1), 127, np.int8),
    "each": np.full(4, 0.01, np.float32),
    "b": floats(4),
    "b32": np.arange(4, dtype=np.int32),
    "one8": np.int8(1),
    "z16": np.uint16(0),
    "mid16": np.uint16(32768),
    "sigmoid": np.float32(1 / 65536),
    "tanh": np.float32(1 / 32768),
    "tiny": np.float32(1e-7),
    "m4": np.ones((4, 4), INT4),
    "blocks": np.ones((2, 4), np.float32),
    "twice": np.float32([1, 1, 2, 2]),
}


def pair(source, result, zero="z", scale="s"):
    return f"""[{result}_q] {result}_codes = QuantizeLinear({source}, {scale}, {zero})
        [{result}_dq] {result} = DequantizeLinear({result}_codes, {scale}, {zero}) """


def conv(zero="z", weight="w", axis=0, bias=""):
    """From x to c."""
    return f"""{pair("x", "xd", zero)} wd = DequantizeLinear<axis = {axis}>({weight}, each)
        bd = DequantizeLinear(b32, s)  [conv] c = Conv(xd, wd {bias and ","} {bias}) """


def unit(operator, zero="z", out_zero=None, out_scale="s"):
    return (
        f"{pair('x', 'xd', zero)} [op] t = {operator} {pair('t', 'y', out_zero or zero, out_scale)}"
    )


def broken(target, body, signature=IMAGES, **arrays):
    # Only what the graph uses: a spare bias would be judged too.
    model = build(signature, body, **ARRAYS | arrays)
    for node in reversed(model.graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            model.graph.remove(node, safe=True)
    return {found.rule: found.names for found in broken_rules(Subject(model, TARGETS[target]))}


RESIDUAL = f"{conv(bias='bd')} r = Relu(c) {pair('r', 'rd')} t = Add(rd, xd) {pair('t', 'y')}"
SYMMETRIC_RESIDUAL = f"{conv('z8', bias='b')} t = Add(c, xd)  y = Relu(t)"
IN_BLOCKS = "md = DequantizeLinear<axis = 0, block_size = 2>(m4, blocks)  y = MatMul(x, md)"
PARTIAL = "[dq] md = DequantizeLinear<axis = 0, block_size = 3>(m4, blocks)  y = MatMul(x, md)"
LOUD = f"{conv(weight='loud')} {pair('c', 'y')}"
SIGNED = f"{conv('z8')} {pair('c', 'y', 'z8')}"

CLEAN = [
    *((target, RESIDUAL, IMAGES) for target in ("cpu", "vnni", "web", "openvino", "qnn")),
    ("vnni", LOUD, IMAGES),
    ("arm", SIGNED, IMAGES),
    ("tensorrt", SYMMETRIC_RESIDUAL, IMAGES),
    ("tensorrt", IN_BLOCKS, MATRICES),
    (
        "tensorrt",
        f"""{pair("x", "xd", "z8")} md = DequantizeLinear<axis = 0>(m, each)
        mt = Transpose(md)  y = MatMul(xd, mt)""",
        MATRICES,
    ),
    ("qnn", unit("Sigmoid(xd)", "z16", out_scale="sigmoid"), IMAGES),
    ("qnn", unit("Tanh(xd)", "z16", "mid16", "tanh"), IMAGES),
    ("qnn", unit("com.microsoft.Gelu(xd)"), IMAGES),
    ("qnn", unit("Clip(xd, tiny, s)"), IMAGES),
    ("qnn", f"{pair('x', 'a')} {pair('a', 'c', 'z16')} t = Exp(c) {pair('t', 'y', 'z16')}", IMAGES),
    (
        "qnn",
        f"""{pair("x", "xd")} n = Shape(xd)  f = Cast<to = 1>(n)  g = Floor(f)  k = Cast<to = 7>(g)
        t = Reshape(xd, k) {pair("t", "y")}""",
        IMAGES,
    ),
    ("qnn", f"n = Neg(x)  t = Cast<to = 1>(n) {pair('t', 'y')}", "(int64[4] x) => (float[4] y)"),
    ("qnn", f"t = Cast<to = 1>(x) {pair('t', 'y')}", "(float16[4] x) => (float[4] y)"),
]

DYNAMIC = """[dyn] q, qs, qz = DynamicQuantizeLinear(x)  [mm] i = MatMulInteger(q, m, qz)
    y = Cast<to = 1>(i)"""
PER_CHANNEL = "[q] q = QuantizeLinear<output_dtype = 3>(x, each)  y = DequantizeLinear(q, each)"
BRANCH = f"""{pair("x", "xd")} [if] y = If(flag) <
    then_branch = a() => (float[4] p) {{ p = Neg(xd) }},
    else_branch = b() => (float[4] q) {{ q = Abs(xd) }}>"""

# rule, target, body, signature, offenders
BROKEN = [
    ("pair-safe", "cpu", LOUD, IMAGES, ["conv"]),
    ("pair-safe", "openvino", LOUD, IMAGES, ["conv"]),
    ("activation-product", "openvino", unit("MatMul(xd, xd)"), MATRICES, ["op"]),
    ("activation-type", "cpu", SIGNED, IMAGES, ["xd_q", "y_q"]),
    ("weight-axis", "tensorrt", f"{conv('z8', axis=1)} y = Relu(c)", IMAGES, ["conv"]),
    (
        "weight-axis",
        "cpu",
        "md = DequantizeLinear<axis = 1>(m, each)" + unit("Gemm<transB = 1>(xd, md)"),
        MATRICES,
        ["op"],
    ),
    ("operators", "tensorrt", DYNAMIC, MATRICES, ["dyn", "mm"]),
    (
        "constant-scales",
        "tensorrt",
        "top = ReduceMax<keepdims = 0>(x)" + pair("x", "y", "z8", "top"),
        IMAGES,
        ["y_q", "y_dq"],
    ),
    ("per-tensor-activations", "tensorrt", PER_CHANNEL, IMAGES, ["q"]),
    ("types", "tensorrt", f"{conv()} y = Relu(c)", IMAGES, ["xd_q", "xd_dq"]),
    ("zero-point", "tensorrt", f"{conv('one8')} y = Relu(c)", IMAGES, ["xd_q", "xd_dq"]),
    ("bias-type", "tensorrt", f"{conv('z8', bias='bd')} y = Relu(c)", IMAGES, ["conv"]),
    ("placement", "tensorrt", SIGNED, IMAGES, ["y_dq"]),
    ("placement", "tensorrt", f"{conv('z8')} {pair('c', 'd', 'z8')} y = Exp(d)", IMAGES, ["d_dq"]),
    (
        "placement",
        "tensorrt",
        f"{conv('z8')} {pair('c', 'd', 'z8')} y = Add(d, xd)",
        IMAGES,
        ["xd_dq", "d_dq"],
    ),
    ("static-shapes", "qnn", unit("Exp(xd)"), "(float[N, 4] x) => (float[N, 4] y)", ["x"]),
    (
        "static-shapes",
        "qnn",
        f"{pair('x', 'xd')} [op] y = NonZero(xd)",
        "(float[4] x) => (int64[1, N] y)",
        ["op"],
    ),
    ("control-flow", "qnn", BRANCH, "(float[4] x, bool flag) => (float[4] y)", ["if"]),
    ("activation-type", "qnn", SIGNED, IMAGES, ["xd_q", "y_q"]),
    ("range", "qnn", unit("Exp(xd)", out_scale="tiny"), IMAGES, ["y_q"]),
    ("whole-units", "qnn", f"{conv()} y = Relu(c)", IMAGES, ["conv"]),
    ("whole-units", "qnn", f"[op] t = Exp(x) {pair('t', 'y')}", IMAGES, ["op"]),
    ("whole-units", "qnn", unit("Mul(xd, s)"), IMAGES, ["op"]),
    (
        "whole-units",
        "qnn",
        f"{pair('x', 'xd')} [a] g = com.microsoft.Gelu(xd)  [b] t = Neg(g) {pair('t', 'y')}",
        IMAGES,
        ["a", "b"],
    ),
    ("unit-type", "qnn", unit("Exp(xd)", "z", "z16"), IMAGES, ["op"]),
    ("bias-type", "qnn", f"{conv(bias='b')} {pair('c', 'y')}", IMAGES, ["conv"]),
    (
        "matmul-weights",
        "qnn",
        "md = DequantizeLinear<axis = 1>(m, each)" + unit("MatMul(xd, md)"),
        MATRICES,
        ["op"],
    ),
    ("fixed-scales", "qnn", unit("Sigmoid(xd)", "z16"), IMAGES, ["op"]),
    ("fixed-scales", "qnn", unit("Tanh(xd)", "z16", out_scale="tanh"), IMAGES, ["op"]),
    ("activation-type", "arm", RESIDUAL, IMAGES, ["xd_q", "rd_q", "y_q"]),
    ("types", "web", unit("Exp(xd)", "z16"), IMAGES, ["xd_q", "y_q"]),
    *(("whole-blocks", target, PARTIAL, MATRICES, ["dq"]) for target in ("openvino", "tensorrt")),
    (
        "narrow-constants",
        "tensorrt",
        "[cast] f = Cast<to = 1>(m)  md = Mul(f, each)  y = MatMul(x, md)",
        MATRICES,
        ["cast"],
    ),
    (
        "narrow-constants",
        "tensorrt",
        "[op] rows = Gather(m, x)  y = DequantizeLinear(rows, s)",
        "(int64[4] x) => (float[4, 4] y)",
        ["op"],
    ),
    (
        "scalar-factors",
        "qnn",
        f"{pair('x', 'xd')} p = MatMul(xd, xd) {pair('p', 'pd')} k = DequantizeLinear(z, s, z) "
        f"[op] t = Div(pd, k) {pair('t', 'y')}",
        MATRICES,
        ["op"],
    ),
    ("erf", "qnn", unit("Erf(xd)", "z16"), IMAGES, ["op"]),
    *(
        ("layer-norm", "qnn", pair("b", "bd", zero) + unit(norm, "z16"), MATRICES, ["op"])
        for zero, norm in (
            ("z16", "LayerNormalization(xd, bd, bd)"),
            ("z", "LayerNormalization(xd, bd)"),
        )
    ),
    ("matmul-activations", "qnn", unit("MatMul(xd, xd)", "z16"), MATRICES, ["op"]),
    (
        "same-scales",
        "qnn",
        unit('Resize<mode = "linear">(xd, , twice)', out_scale="tanh"),
        "(float[1, 4, 8, 8] x) => (float[1, 4, 16, 16] y)",
        ["op"],
    ),
    (
        "bias-type",
        "qnn",
        pair("b", "bd", "z16") + unit("LayerNormalization(xd, bd, bd)", "z16"),
        MATRICES,
        ["op"],
    ),
]


@pytest.mark.parametrize(("target", "body", "signature"), CLEAN, ids=[case[0] for case in CLEAN])
def test_a_clean_graph_breaks_no_rule(target, body, signature):
    assert broken(target, body, signature) == {}


@pytest.mark.parametrize(
    ("rule", "target", "body", "signature", "offenders"),
    BROKEN,
    ids=[f"{case[1]} {case[0]}" for case in BROKEN],
)
def test_a_rule_names_what_breaks_it(rule, target, body, signature, offenders):
    assert list(broken(target, body, signature)[rule]) == offenders


def test_every_rule_has_a_graph_that_breaks_it():
    for key, rule in RULES.items():
        targets = [name for name, target in TARGETS.items() if key in target.rules.split()]
        name = rule.reported_as or key
        assert any(case[0] == name and case[1] in targets for case in BROKEN), rule


@pytest.mark.parametrize("target", TARGETS)
def test_a_float_model_is_not_rule_clean(target):
    model = build(IMAGES, "y = Conv(x, w)", w=floats(4, 4, 1, 1))
    assert violations(model, target)[0] == "nothing is quantized"


def test_a_violation_is_one_line_however_many_nodes_break_it():
    body = "".join(pair(f"t{i}" if i else "x", f"t{i + 1}", "z8") for i in range(9))
    (line,) = violations(build(IMAGES, body + "y = Relu(t9)"), "cpu")
    assert line.endswith("t1_q, t2_q, t3_q, t4_q and 5 more")


def saturating_targets(weight, operator, signature):
    body = "wd = DequantizeLinear(k, s, z8)" + unit(operator)
    weight = np.array(weight, np.int8)
    return [t for t in ("cpu", "openvino") if "pair-safe" in broken(t, body, signature, k=weight)]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([127, 1, -127, -1], []),
        ([127, 2, 0, 0], ["cpu", "openvino"]),
        ([0, 0, -65, -64], ["cpu", "openvino"]),
        ([0, 127, 127, 0], []),
    ],
)
def test_only_a_pair_that_sums_past_128_saturates(column, expected):
    signature = "(float[1, 4] x) => (float[1, 1] y)"
    assert saturating_targets([[n] for n in column], "MatMul(xd, wd)", signature) == expected
    assert saturating_targets([column], "Gemm<transB = 1>(xd, wd)", signature) == expected


@pytest.mark.parametrize(
    ("positions", "expected"),
    [([[0, 0, 127], [127, 0, 0]], ["cpu"]), ([[0, 0, 0], [127, 127, 0]], ["openvino"])],
)
def test_with_odd_channels_the_two_runtimes_pair_differently(positions, expected):
    weight = np.transpose(positions)[None]
    signature = "(float[1, 3, 8] x) => (float[1, 1, 7] y)"
    assert saturating_targets(weight, "Conv(xd, wd)", signature) == expected


def test_a_depthwise_conv_may_use_the_full_range():
    signature = "(float[1, 4, 8] x) => (float[1, 4, 7] y)"
    assert saturating_targets(np.full((4, 1, 2), 127), "Conv<group = 4>(xd, wd)", signature) == []
    assert saturating_targets(np.full((8, 1, 2), 127), "Conv<group = 4>(xd, wd)", signature) == [
        "cpu"
    ]
