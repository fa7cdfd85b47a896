"""Every spelling of HardSwish and HardSigmoid stays in integers between two convolutions."""

import onnx_ir as ir
import pytest

from quantize_cli.audit.rules import violations
from tests.harness import optimized_op_types, run
from tests.models.networks import between_convs


def spelled_out(n, x):
    return n.op("Div", n.op("Mul", x, n.op("Clip", n.op("Add", x, 3.0), 0.0, 6.0)), 6.0)


SPELLINGS = {
    "operator": lambda n, x: n.op("HardSwish", x),
    "gated": lambda n, x: n.op("Mul", x, n.op("HardSigmoid", x, alpha=1 / 6)),
    "spelled out": spelled_out,
    "gate alone": lambda n, x: n.op("HardSigmoid", x, alpha=0.3, beta=0.4),
}


def loud(middle):
    return between_convs(lambda n, x: middle(n, n.op("Mul", x, 3.0)))


@pytest.mark.parametrize("target", ["cpu", "arm"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_float_node_is_left_between_the_convolutions(spelling, target, tmp_path):
    done = run(loud(SPELLINGS[spelling]), target=target)
    assert done.sqnr_db(optimize=False) > 28
    assert not violations(ir.from_proto(done.model), target)
    if target == "cpu":
        kernels = optimized_op_types(done.model, tmp_path)
        assert kernels.count("QuantizeLinear") == kernels.count("DequantizeLinear") == 1
        assert done.sqnr_db() > 28


def test_a_gate_whose_range_would_not_clamp_stays_in_float(tmp_path):
    case = loud(SPELLINGS["gate alone"])
    gate = next(node for node in case[0].graph.node if node.op_type == "HardSigmoid")
    (tmp_path / "o.toml").write_text(f'[range]\n"{gate.output[0]}" = [0, 2]\n')
    done = run(case, overrides=tmp_path / "o.toml")
    assert "HardSigmoid" in done.op_types
    assert done.sqnr_db() > 26


def test_an_excluded_activation_stays_as_it_is():
    assert "HardSwish" in run(loud(SPELLINGS["operator"]), exclude_op=["HardSwish"]).op_types
