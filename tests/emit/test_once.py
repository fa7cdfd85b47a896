import numpy as np
import pytest

from quantize_cli import emit
from quantize_cli.graph.edit import remove_unused
from tests.emit.ort_cpu.test_attention_layout import block
from tests.harness import run
from tests.models.networks import net


def conv_then_dense():
    n = net()
    maps = n.op("Reshape", n.conv(n.input("x", (1, 32, 16, 16))), np.array([1, 32, 256]))
    return n.done(n.dense(maps, 256, 256), (1, 32, 256))


@pytest.mark.parametrize("build", [block, conv_then_dense])
def test_no_node_is_written_only_to_be_dropped(build, monkeypatch):
    dropped = []

    def counting(model):
        before = len(model.graph)
        remove_unused(model)
        dropped.append(before - len(model.graph))

    monkeypatch.setattr(emit, "remove_unused", counting)
    done = run(build(), effort="fast")
    assert "MatMulInteger" in done.op_types
    assert done.sqnr_db() > 25
    assert dropped == [0]
