"""The imitations against plain arithmetic. The real runtimes are in tests/runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize_cli
from quantize_cli.graph.imitations import IMITATED
from quantize_cli.runtime.session import Machine, Session
from tests.graph.layers import half_layers, wide_layer
from tests.harness import outputs_of, run, sqnr_db
from tests.models.networks import net, one_fragile_layer, residual_cnn


def answer(model, feed, how):
    return Session(ir.from_proto(model), Machine(), how).run(feed)


def constants(model):
    return [onnx.numpy_helper.to_array(x) for x in model.graph.initializer]


def summed_in_float16(x, weight):
    total = np.zeros((len(x), weight.shape[1]), np.float16)
    for column, row in zip(x.T.astype(float), weight, strict=True):
        total = (total + column[:, None] * row).astype(np.float16)
    return total


def product(x_shape, weight, op_type="MatMul", *bias, opset=17, between=False, **attributes):
    n = net()
    n.dtype = np.float16
    x = n.input("x", x_shape)
    y = n.op(op_type, n.op("Mul", x, 1.0) if between else x, weight, *bias, **attributes)
    n.output(n.op("Add", y, 0.0, out="y"), None)
    imports = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(n.graph(), opset_imports=imports, ir_version=8)


def halves(*shapes):
    n = net()
    return [n.noise(*shape).astype(np.float16) for shape in shapes]


def test_a_16_bit_layer_drops_low_bytes_and_has_a_short_factor():
    model, feed = wide_layer("Gemm")
    step, x_zero, codes, scales, _, bias, _, _, y_step, y_zero = constants(model)
    factor, codes = step * scales.astype(float) / y_step, codes.astype(np.int64)
    lift = (128 - codes.sum(1) * int(x_zero)) >> 8
    kept = (feed["x"] @ codes.T >> 8) + lift + np.rint(bias + y_zero / factor) // 256
    expected = np.rint(kept * (256 * factor).astype(np.float16))
    assert np.abs(answer(model, feed, "htp")["y"] - expected).max() <= 1
    assert np.abs(answer(model, feed, "exact")["y"] - expected).mean() > 5


@pytest.mark.parametrize(("name", "dtype"), [("dense", np.uint8), ("strided depthwise", np.uint16)])
def test_other_layers_stay_exact_on_the_htp(name, dtype):
    model, feed = wide_layer(name, dtype)
    assert np.array_equal(*(answer(model, feed, how)["y"] for how in ("htp", "exact")))


def test_a_fragment_needs_no_shapes_and_may_end_inside_a_layer():
    model, feed = wide_layer("dense")
    whole = answer(model, feed, "htp")["y"]
    del model.graph.value_info[:]
    model.graph.input[0].type.tensor_type.ClearField("shape")
    model.graph.output.append(onnx.helper.make_tensor_value_info("sum", 1, None))
    assert np.array_equal(answer(model, feed, "htp")["y"], whole)
    del model.graph.output[0], model.graph.node[-1]
    assert np.array_equal(*(answer(model, feed, how)["sum"] for how in ("htp", "exact")))


@pytest.mark.parametrize("how", IMITATED)
def test_an_imitation_leaves_its_model_unchanged(how):
    for proto, _ in (wide_layer("dense"), half_layers()):
        before = ir.to_proto(model := ir.from_proto(proto))
        IMITATED[how].rewrite(model)
        assert ir.to_proto(model) == before


@pytest.mark.parametrize("share", [1, 0.1])
@pytest.mark.parametrize("width", [30, 1000])
def test_a_float16_sum_has_the_error_of_one_rounded_after_each_term(width, share):
    x, weight = halves((64, width), (width, 64))
    x[:, int(share * width) + 8 :] = 0  # As a padded sample's attention weights are.
    exact, found = x.astype(float) @ weight, answer(product(None, weight), {"x": x}, "half-sums")
    expected = sqnr_db(exact, summed_in_float16(x, weight))
    assert sqnr_db(exact, found["y"]) == pytest.approx(expected, abs=1)


def test_a_rows_error_does_not_depend_on_its_batch():
    x, weight = halves((8, 256), (256, 64))
    model = product(("batch", 256), weight)
    together, alone = (answer(model, {"x": rows}, "half-sums")["y"] for rows in (x, x[5:]))
    assert sqnr_db(together[5:], alone) > 65


def test_a_running_sum_overflows_although_the_result_would_fit():
    x, weight = np.full((1, 64), 100, np.float16), np.full((64, 4), 100, np.float16)
    weight[32:] *= -1
    model = product(x.shape, weight)
    assert not answer(model, {"x": x}, "rounded")["y"].any()
    assert not np.isfinite(answer(model, {"x": x}, "half-sums")["y"]).any()


def test_a_long_float16_pool_stops_growing():
    model, feed = half_layers()
    pixels = feed["pool input"].reshape(32, -1)
    expected = summed_in_float16(pixels, np.ones((6400, 1))).ravel() / 6400
    assert answer(model, feed, "half-sums")["pool"].ravel() == pytest.approx(expected, rel=1e-3)
    assert sqnr_db(pixels.mean(1, dtype=float), expected) < 30


@pytest.mark.parametrize(
    ("shapes", "attributes"),
    [
        ([(5,), (5, 3)], None),
        ([(2, 4, 5), (5,)], None),
        ([(5,), (2, 5, 3)], None),
        ([(2, 4, 1), (2, 1, 3)], None),
        ([(5, 4), (3, 5), (4, 3)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
        ([(4, 2), (2, 3), (3,)], {}),
    ],
    ids=str,
)
def test_float16_sums_take_every_form_of_product(shapes, attributes):
    x, weight, *bias = halves(*shapes)
    op_type = "MatMul" if attributes is None else "Gemm"
    model = product(None, weight, op_type, *bias, **attributes or {})
    rounded, summed = (answer(model, {"x": x}, how)["y"] for how in ("rounded", "half-sums"))
    assert rounded.shape == summed.shape
    assert sqnr_db(rounded, summed) > 55


@pytest.mark.parametrize(
    ("opset", "batch", "is_widened"), [(13, "batch", True), (13, 1, False), (14, "batch", False)]
)
def test_a_product_between_nodes_without_float16_kernels_sums_in_float32(opset, batch, is_widened):
    x, weight = halves((1, 8, 256), (256, 64))
    model = product((batch, 8, 256), weight, opset=opset, between=True)
    rounded, summed = (answer(model, {"x": x}, how)["y"] for how in ("rounded", "half-sums"))
    assert np.array_equal(rounded, summed) == is_widened


def test_the_portable_target_prints_the_float16_figure_of_its_worst_processor():
    case = residual_cnn()
    cpu, arm, vnni = (
        run(case, target=name, activations="float16", effort="fast")
        for name in ("cpu", "arm", "vnni")
    )
    assert cpu.result.sqnr_db == arm.result.sqnr_db < vnni.result.sqnr_db - 6
    compared = quantize_cli.compare(case[0], cpu.model, case[1])
    assert compared.sqnr_db == pytest.approx(cpu.result.sqnr_db, abs=2)
    assert sum("ARM's float16 sums" in note for note in compared.notes) == 1


def test_the_figure_for_qnn_has_the_coarse_sums_in_it():
    model, samples = one_fragile_layer()
    checked = samples[-4:]
    done = run((model, samples[:-4]), eval_data=checked, target="qnn", activations="int16")
    exact = sqnr_db(*(outputs_of(x, checked, optimize=False) for x in (model, done.model)))
    assert done.result.outputs[0].pooled_sqnr_db < exact - 2
