import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest

from quantize_cli.calibrate.collect import collect
from quantize_cli.drivers.tapping import Pass
from quantize_cli.runtime.session import Machine
from tests.models.networks import net

LOOP = """
<ir_version: 8, opset_import: ["" : 17]>
g (float[2] x, bool go) => (float[] y, int64[] seen) <int64 n = {3}, bool yes = {1}> {
    y, seen = Loop<body = body (int64 i, bool on, float[] grown)
            => (bool more, float[] next, int64 at) {
        more = Identity(on)
        at = Identity(i)
        next = If<
            then_branch = a () => (float[] t) { doubled = Add(grown, grown)
                                                t = Concat<axis = 0>(doubled, x) },
            else_branch = b () => (float[] e) { e = Neg(grown) }>(go)
    }>(n, yes, x)
}
"""


def test_a_tap_inside_a_branch_inside_a_loop_sees_every_iteration():
    model = ir.from_proto(onnx.parser.parse_model(LOOP))
    feed = {"x": np.array([1, -2], np.float32), "go": np.array(True)}
    found = collect(model, ["doubled", "e"], Pass([feed], Machine()))
    assert (found["doubled"].count, found["doubled"].minimum) == (2 + 4 + 6, -16)
    assert found["e"].count == 0


@pytest.mark.parametrize("batch_leads", [True, False])
def test_statistics_depend_on_neither_order_nor_batch_size_nor_threads(batch_leads):
    n = net()
    y = n.op(
        "Transpose", n.input("x", ("n", 5, 4000)), perm=[0, 2, 1] if batch_leads else [1, 0, 2]
    )
    proto, feeds = n.done(y, None, lambda i: {"x": (1 + i) * n.noise(1, 5, 4000)})
    model = ir.from_proto(proto)
    one = collect(model, [y], Pass(feeds, Machine()))[y]
    other = collect(model, [y], Pass(feeds[::-1], Machine(threads=3), batch_size=5))[y]
    assert np.array_equal(one.bins, other.bins)
    assert (one.samples, one.average_peak) == (other.samples, other.average_peak)


def test_a_loop_s_own_outputs_keep_their_taps_when_an_inner_tensor_is_tapped():
    model = ir.from_proto(
        onnx.parser.parse_model(
            LOOP.replace("at = Identity(i)", "at = Abs(x)")
            .replace("int64 at", "float[2] at")
            .replace("int64[] seen", "float[] seen")
        )
    )
    feed = {"x": np.array([1, -2], np.float32), "go": np.array(True)}
    found = collect(model, ["seen", "doubled"], Pass([feed], Machine()))
    assert (found["seen"].count, found["seen"].minimum, found["doubled"].count) == (6, 1, 12)
