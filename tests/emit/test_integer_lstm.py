import numpy as np
import onnx_ir as ir
import pytest

from quantize_cli.audit.rules import violations
from tests.harness import outputs_of, run
from tests.models.networks import net


def lstm(directions=1, inputs=32, state=False):
    n, width = net(), 48
    x = n.input("x", (12, 1, inputs))
    w, r = (n.weight(directions, 4 * width, size, axis=1) for size in (inputs, width))
    start = ["", *[np.full((directions, 1, width), 0.3, np.float32)] * 2] * state
    direction = ("forward", "bidirectional")[directions - 1]
    y = n.op(
        "LSTM",
        x,
        w,
        r,
        n.bias(directions, 8 * width),
        *start,
        hidden_size=width,
        direction=direction,
        layout=0,
    )
    return n.done(y, (12, directions, 1, width))


@pytest.mark.parametrize("shape", [(1, 32, False), (1, 33, True), (2, 32, True)])
@pytest.mark.parametrize("options", [{}, {"mode": "dynamic"}, {"per_tensor": True}])
def test_form_ort_runs_an_lstm_on_integers_that_cannot_saturate(shape, options):
    done = run(lstm(*shape), form="ort", **options)
    (layer,) = done.result.layers
    assert (layer.precision, layer.kernel) == ("int8-lstm", "DynamicQuantizeLSTM")
    assert done.sqnr_db() > 25
    assert violations(ir.from_proto(done.model), "cpu") == []


def test_the_standard_form_stores_an_lstm_and_names_the_option():
    (layer,) = run(lstm()).result.layers
    assert layer.precision == "weights"
    assert "--form ort" in layer.reason


def test_two_directions_with_an_odd_width_stay_in_float_compute():
    (layer,) = run(lstm(2, 33), form="ort").result.layers
    assert layer.precision == "weights"
    assert "--form ort" not in layer.reason


def test_the_floor_takes_an_lstm_out_of_integers():
    in_integers = run(lstm(), form="ort").result.sqnr_db
    assert run(lstm(), form="ort", min_sqnr=in_integers).precisions == ["weights"]


@pytest.mark.parametrize("state", [False, True])
def test_an_integer_lstm_gives_a_sample_the_same_answer_in_any_batch(state):
    n, width = net(), 48
    x, more = n.input("x", (12, "batch", 32)), []
    if state:
        more = [n.input("lengths", ("batch",), np.int32), n.input("start", (1, "batch", width))]
    w, r = (n.weight(1, 4 * width, size, axis=1) for size in (32, width))
    y = n.op("LSTM", x, w, r, "", *more, hidden_size=width)
    n.nodes[-1].output.append("last")
    n.output("last", (1, "batch", width))

    def feed(batch):
        given = {"lengths": np.full(batch, 9, np.int32), "start": n.noise(1, batch, width) / 4}
        sizes = np.arange(1, batch + 1, dtype="f")[:, None]
        return {x: n.noise(12, batch, 32) * sizes} | (given if state else {})

    done = run(n.done(y, (12, 1, "batch", width), lambda _: feed(1)), form="ort")
    assert done.kernels == ["DynamicQuantizeLSTM"]
    done.samples = [batch := feed(3)]
    assert min(done.sqnr_db(0), done.sqnr_db(1)) > 25
    first = {name: x[:1] if x.ndim == 1 else x[:, :1] for name, x in batch.items()}
    together, alone = outputs_of(done.model, [batch, first])
    np.testing.assert_array_equal(together[0][:, :, :1], alone[0])
