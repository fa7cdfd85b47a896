"""Padded channels and copying Resizes change a model's speed, and not one of its answers."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantize_cli.audit.rules import violations
from tests.harness import initializers, optimized_op_types, outputs_of, run
from tests.models.networks import between_convs, net
from tests.models.traps import IMAGE

PICTURE = (1, 3, 12, 12)


@pytest.fixture
def processor(monkeypatch):
    # The table would keep networks as small as these in float.
    monkeypatch.setattr("quantize_cli.stages.search.fastest", lambda start, _: start)

    def become(kind):
        monkeypatch.setattr("quantize_cli.verify.stand_in.processor_kind", lambda: kind)

    return become


def inverted_block(width, middle=lambda n, x: x):
    n = net()
    x = n.relu(n.conv(n.input("x", PICTURE), 3, 16))
    wide = n.op("HardSwish", n.conv(x, 16, width, k=1))
    wide = middle(n, n.relu(n.conv(wide, width, width, group=width)))
    return n.done(n.op("Add", x, n.conv(wide, width, 16)), (1, 16, 12, 12))


def excited(n, x):
    squeezed = n.relu(n.conv(n.op("GlobalAveragePool", x), 40, 14, k=1))
    return n.op("Mul", x, n.op("Sigmoid", n.conv(squeezed, 14, 40, k=1)))


def weight_shapes(done):
    return {w.shape[:2] for w in initializers(done.model, onnx.TensorProto.INT8) if w.ndim == 4}


def assert_same_answers(one, other):
    for a, b in zip(*(outputs_of(x.model, one.samples[:4]) for x in (one, other)), strict=True):
        np.testing.assert_array_equal(a[0], b[0])


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (inverted_block(40), {(48, 16), (48, 1), (16, 48)}),
        (inverted_block(27), {(32, 16), (32, 1), (16, 32)}),
        (inverted_block(40, excited), {(48, 16), (48, 1), (16, 48)}),
        (inverted_block(20), {(20, 16), (20, 1), (16, 20)}),
    ],
    ids=["even", "odd", "excited", "too far"],
)
def test_with_vnni_channels_are_padded(case, shapes, processor):
    processor("arm")
    plain = run(case)
    processor("vnni")
    padded = run(case)
    assert weight_shapes(padded) == {(16, 4), *shapes}
    assert set(padded.kernels) == {"QLinearConv"}
    assert not violations(ir.from_proto(padded.model), "cpu")
    said = [any("padded" in note for note in x.result.notes) for x in (plain, padded)]
    assert said == [False, True]
    assert_same_answers(plain, padded)


@pytest.mark.parametrize(
    "middle",
    [
        lambda n, x: n.op("Softmax", x, axis=1),
        lambda n, x: n.op("Mul", n.op("Add", x, n.noise(40, 12, 12)), x),
        lambda n, x: n.op("Mul", x, n.op("Sigmoid", n.conv(x, 40, 1))),
        lambda n, x: n.output(x, (1, 40, 12, 12)) or x,
    ],
    ids=["mixed", "constant", "broadcast", "output"],
)
def test_channels_that_something_else_counts_are_left(middle):
    done = run(inverted_block(40, middle), target="vnni")
    assert (40, 1) in weight_shapes(done)
    assert done.result.outputs[0].pooled_sqnr_db > 20


def test_plain_qdq_is_not_padded():
    assert (16, 3) in weight_shapes(run(inverted_block(40), target="vnni", method="kl"))


def test_saved_choices_keep_the_padding_on_another_processor(processor):
    processor("vnni")
    first = run(inverted_block(40))
    processor("arm")
    again = run(inverted_block(40), choices=first.result.choices)
    assert again.model.SerializeToString() == first.model.SerializeToString()


@pytest.mark.parametrize(
    ("factors", "grid", "rounding", "copies"),
    [
        ((2, 2), "asymmetric", "floor", True),
        ((3, 2), "half_pixel", "round_prefer_floor", True),
        ((1, 4), "pytorch_half_pixel", "round_prefer_ceil", True),
        ((2, 2), "half_pixel", "floor", False),
        ((3, 3), "asymmetric", "round_prefer_floor", False),
        ((1.5, 2), "asymmetric", "floor", False),
    ],
)
@pytest.mark.parametrize("by_size", [False, True])
def test_a_resize_that_repeats_pixels_is_a_copy(factors, grid, rounding, copies, by_size, tmp_path):
    shape = (np.array(IMAGE) * (1, 1, *factors)).astype(np.int64)
    how = ("", shape) if by_size else (np.float32([1, 1, *factors]),)
    modes = {"coordinate_transformation_mode": grid, "nearest_mode": rounding}
    case = between_convs(lambda n, x: n.op("Resize", x, "", *how, **modes), shape=shape.tolist())
    fast, plain = run(case), run(case, form="qdq")
    kernels = optimized_op_types(fast.model, tmp_path)
    assert ("Expand" in kernels, "Resize" in kernels) == (copies, not copies)
    assert kernels.count("Transpose") == 2
    assert_same_answers(fast, plain)


def strided_stem(width, k, pads, stride=2, bias=True, declared=None, after="Relu"):
    n = net()
    x = n.input("x", (2, 3, 10, declared or width))
    # Like neighbours, as in a trained stem, so that every pair of them is near the limit.
    w = np.float32(1 + n.rng.random((16, 3, k, k)) / 9) * n.rng.choice([-1, 1], (16, 3, k, k))
    operands = [w.astype(np.float32) / k, *[n.bias(16)] * bias]
    x = n.op("Conv", x, *operands, pads=pads, strides=[stride] * 2, kernel_shape=[k, k])
    model, _ = n.done(n.conv(n.op(after, x), 16, 16), (2, 16, None, None))
    return model, [{"x": x} for x in n.rng.standard_normal((8, 2, 3, 10, width), np.float32)]


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (strided_stem(16, 3, [1] * 4), (32, 12)),
        (strided_stem(16, 7, [3] * 4), (32, 12)),
        (strided_stem(12, 6, [2] * 4, after="Sigmoid"), (32, 12)),
        (strided_stem(16, 3, [0, 0, 1, 1], bias=False), (32, 12)),
        (strided_stem(16, 7, [2, 5, 0, 0]), (32, 12)),
        (strided_stem(4, 2, [0] * 4), (32, 12)),
        (strided_stem(16, 3, [0] * 4), (16, 4)),
        (strided_stem(18, 3, [1] * 4), (16, 4)),
        (strided_stem(16, 3, [1] * 4, stride=1), (16, 4)),
        (strided_stem(16, 3, [1] * 4, declared="width"), (16, 4)),
    ],
)
def test_a_stem_that_halves_a_fixed_width_joins_pixels(case, shape, processor, tmp_path):
    processor("arm")
    plain = run(case)
    processor("vnni")
    joined = run(case)
    assert weight_shapes(joined) == {shape, (16, 16)}
    assert set(joined.kernels) == {"QLinearConv"}
    assert optimized_op_types(joined.model, tmp_path).count("Transpose") == 2
    assert not violations(ir.from_proto(joined.model), "cpu")
    assert_same_answers(plain, joined)
