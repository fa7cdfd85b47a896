import numpy as np
import pytest

from tests.graph.support import net, only, op_counts, prepared
from tests.harness import run

END = 2**63 - 1
YOLOX = [(0, 0), (1, 0), (0, 1), (1, 1)]


def focus(corners=YOLOX, apart=True, end=END, side=16, k=3, **attributes):
    n = net()
    x = n.input("x", (1, 3, side, side))

    def part(row, column):
        if not apart:
            return n.op("Slice", x, [row, column], [end] * 2, [-2, -1], [2, 2])
        return n.op("Slice", n.op("Slice", x, [row], [end], [2], [2]), [column], [end], [3], [2])

    stacked = n.op("Concat", *(part(*corner) for corner in corners), axis=1, out="stacked")
    y = n.relu(n.conv(stacked, 3 * len(corners), 16, k, **attributes))
    return n.done(n.conv(y, 16, 16), (1, 16, None, None), lambda _: {"x": n.noise(1, 3, 16, 16)})


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (focus(), 6),
        (focus(YOLOX[::-1], apart=False), 6),
        (focus(end=16, k=1), 2),
        (focus(side="side", strides=[2, 1]), 6),
    ],
)
def test_a_focus_becomes_a_larger_kernel(case, size):
    model = prepared(case)
    assert not {"Slice", "Concat"} & op_counts(model).keys()
    (conv,) = only(model, "Identity").outputs[0].consumers()
    assert conv.inputs[1].shape == (16, 3, size, size)


@pytest.mark.parametrize(
    "case",
    [
        focus(end=12),
        focus(end=16, side="side"),
        focus(YOLOX[:2]),
        focus([(0, 0), (0, 0), (0, 1), (1, 1)]),
        focus(group=2),
        focus(dilations=[2, 2]),
    ],
)
def test_other_slices_and_convolutions_stay(case):
    assert op_counts(prepared(case))["Concat"] == 1


def test_an_override_of_the_stacked_tensor_still_holds(tmp_path):
    (overrides := tmp_path / "overrides.toml").write_text("[range]\nstacked = [-5.0, 6.0]\n")
    done = run(focus(), overrides=overrides, target="vnni")
    (found,) = (x for x in done.result.tensors if x.name == "stacked")
    np.testing.assert_allclose((found.low, found.high), (-5, 6))
    assert set(done.kernels) == {"QLinearConv"}
