import numpy as np
import pytest

from tests.harness import outputs_of, run, sqnr_db
from tests.models.networks import net

WINDOW, BINS, BANDS = 128, 65, 20
PLACES = np.arange(WINDOW)
ANGLES = 2 * np.pi * np.outer(np.arange(BINS), PLACES) / WINDOW
EDGES = np.geomspace(2, BINS - 1, BANDS + 2)
MEL = np.array([np.interp(range(BINS), EDGES[n : n + 3], [0, 1, 0]) for n in range(BANDS)], "f").T


def front_end(form, window):
    n = net()
    basis = (np.vstack([np.cos(ANGLES), np.sin(ANGLES)]) * window).astype("f")
    x = n.input("x", (1, 1, 16 * WINDOW))
    if form == "Conv":
        x = n.op("Conv", x, np.array([[[-0.97, 1]]], "f"), pads=[1, 0])
        parts = n.op("Transpose", n.op("Conv", x, basis[:, None], strides=[WINDOW]), perm=[0, 2, 1])
    else:
        parts = n.op("MatMul", n.op("Reshape", x, (1, 16, WINDOW)), basis.T.copy())
    squares = n.op("Reshape", n.op("Mul", parts, parts), (1, 16, 2, BINS))
    mel = n.op("MatMul", n.op("ReduceSum", squares, (2,), keepdims=0), MEL)
    n.output(n.op("Log", n.op("Add", mel, 1e-9), out="levels"), (1, 16, BANDS))
    y = n.dense(n.relu(n.dense("levels", BANDS, 64)), 64, 32)

    def tone(index):
        wave = np.sin(np.arange(16 * WINDOW) * (0.2 + index / 20)) + n.noise(16 * WINDOW) / 1000
        return {"x": wave.astype("f")[None, None]}

    return n.done(y, (1, 16, 32), tone)


@pytest.mark.parametrize(
    "options", [{}, {"method": "kl"}, {"weights": "int4"}, {"activations": "float16"}], ids=str
)
@pytest.mark.parametrize(
    ("form", "window"),
    [
        ("Conv", np.hanning(WINDOW)),
        ("MatMul", np.ones(WINDOW)),
        ("MatMul", np.pad(np.hamming(64), 32)),
    ],
)
def test_a_spectrum_is_exact_and_the_layers_after_it_are_quantized(form, window, options):
    done = run(front_end(form, window), effort="fast", **options)
    exact, found = ([y[1] for y in outputs_of(x, done.samples)] for x in (done.source, done.model))
    assert sqnr_db(exact, found) > 80
    assert set(done.precisions[:-2]) == {"float"} and "float" not in done.precisions[-2:]
