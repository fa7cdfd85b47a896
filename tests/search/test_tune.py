from types import SimpleNamespace

import numpy as np
import pytest

from quantize_cli.search import tune
from quantize_cli.stages import search
from quantize_cli.verify import stand_in
from tests.harness import run
from tests.models.networks import residual_cnn, thin_depthwise


@pytest.mark.parametrize(
    ("processor", "options", "precision"),
    [
        ("x86", {}, "weights"),
        ("vnni", {}, "weights"),
        ("vnni", {"target": "vnni"}, "int8"),
        ("arm", {}, "int8"),
        ("x86", {"method": "kl"}, "int8"),
        ("x86", {"target": "arm"}, "int8"),
    ],
)
def test_a_thin_depthwise_network_computes_in_float_by_rule(
    monkeypatch, processor, options, precision
):
    monkeypatch.setattr(stand_in, "processor_kind", lambda: processor)
    assert set(run(thin_depthwise(), effort="fast", **options).precisions) == {precision}


def test_tuning_keeps_integers_exactly_where_the_clock_says_they_win(monkeypatch):
    case = residual_cnn()
    convs = [node for node in case[0].graph.node if node.op_type in ("Conv", "Gemm")]
    wins = {node.name: index in (1, 2, 4) for index, node in enumerate(convs)}

    def pretend_time(model):
        layers = (node for node in model.graph if node.name in wins)
        integer = {node.name: node.inputs[1].producer().op_type != "Mul" for node in layers}
        return 1 + sum(integer[name] != wins[name] for name in wins)

    clock = SimpleNamespace(timed=lambda model, _: lambda: pretend_time(model))
    monkeypatch.setattr(search, "tuned", lambda *args: tune.tuned(*args[:3], clock, args[4]))
    monkeypatch.setattr(tune, "time_interleaved", lambda runs, _: np.array([[r() for r in runs]]))
    done = run(case, tune=True, effort="fast")
    assert done.precisions == ["int8" if won else "weights" for won in wins.values()]
