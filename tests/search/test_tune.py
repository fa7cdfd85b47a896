"""Integers only where they are faster: by the cost table, by `--tune`, and by the last timing."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from quantize_cli.plan.costs import AVX2, VNNI
from quantize_cli.result import Speed
from quantize_cli.search import tune
from quantize_cli.stages import search
from quantize_cli.stages.verify import _LEAST_LOSS_MS
from quantize_cli.verify import stand_in
from quantize_cli.verify.check import Check
from tests.harness import run
from tests.models.networks import net, residual_cnn, thin_depthwise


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


@pytest.mark.parametrize("processor", ["x86", "vnni"])
def test_convolutions_of_a_few_channels_compute_in_float_and_so_does_their_small_head(
    monkeypatch, processor
):
    monkeypatch.setattr(stand_in, "processor_kind", lambda: processor)
    n = net()
    x = n.relu(n.conv(n.relu(n.conv(n.input("x", (1, 1, 16, 16)), 1, 8)), 8, 16))
    y = n.dense(n.op("Flatten", n.op("GlobalAveragePool", x)), 16, 10)
    assert run(n.done(y, (1, 10)), effort="fast").precisions == ["weights"] * 3


def test_a_depthwise_network_that_the_floor_would_mix_computes_in_float(monkeypatch):
    monkeypatch.setattr(stand_in, "processor_kind", lambda: "vnni")
    case = thin_depthwise(80)
    assert set(run(case, min_sqnr=10).precisions) == {"int8"}
    assert "int8" not in run(case, min_sqnr=33).precisions


@pytest.mark.parametrize(("speedup", "precision"), [(0.8, "weights"), (1.0, "int8")])
def test_a_default_result_that_is_timed_as_slower_computes_in_float(
    monkeypatch, speedup, precision
):
    monkeypatch.setattr("quantize_cli.stages.verify._LEAST_LOSS_MS", _LEAST_LOSS_MS)
    timed = Speed(5, 5 / speedup, speedup, speedup - 0.05, speedup + 0.05, 9, 1, "CPU")
    monkeypatch.setattr(Check, "speeds", lambda *_: [timed])
    assert set(run(residual_cnn(), effort="fast").precisions) == {precision}
    assert set(run(residual_cnn(), effort="fast", form="qdq").precisions) == {"int8"}


def test_tuning_keeps_integers_exactly_where_the_clock_says_they_win(monkeypatch):
    case = residual_cnn()
    convs = [node for node in case[0].graph.node if node.op_type in ("Conv", "Gemm")]
    wins = {node.name: index in (1, 2, 4) for index, node in enumerate(convs)}

    def pretend_time(model):
        layers = (node for node in model.graph if node.name in wins)
        integer = {node.name: node.inputs[1].producer().op_type != "Mul" for node in layers}
        return 1 + sum(integer[name] != wins[name] for name in wins)

    clock = SimpleNamespace(timed=lambda model, _: lambda: pretend_time(model))
    measured = tune.with_measured_times
    monkeypatch.setattr(search, "with_measured_times", lambda *x: measured(*x[:2], clock, x[3]))
    monkeypatch.setattr(tune, "time_interleaved", lambda runs, _: np.array([[r() for r in runs]]))
    done = run(case, tune=True, effort="fast")
    assert done.precisions == ["int8" if won else "weights" for won in wins.values()]


# Without VNNI, fewer integer layers than this are not surely faster than float.
@pytest.mark.parametrize(("costs", "most"), [(VNNI, 2), (AVX2, 2.25)])
def test_a_speed_up_is_spent_on_accuracy_down_to_its_limit(costs, most, monkeypatch):
    def by_integer_layers(self, source, model):
        nodes = ir.load(model).graph if isinstance(model, Path) else model.graph
        speedup = 1 + sum(node.op_type == "QuantizeLinear" for node in nodes) / 4
        return [Speed(1, 1, speedup, speedup, speedup, 9, 1, "CPU")]

    n = net()
    x = n.input("x", (16, 32))
    for _ in range(8):
        x = n.relu(n.dense(x))
    case = n.done(x, (16, 32))
    monkeypatch.setattr(Check, "speeds", by_integer_layers)
    monkeypatch.setattr("quantize_cli.stages.calibrate.costs_for", lambda *_: costs)
    usual, held, too_much = (run(case, min_speedup=x).result for x in (None, 1.6, 9))
    assert 1.6 <= held.speed.speedup <= most < usual.speed.speedup and held.status == "ok"
    assert held.sqnr_db > usual.sqnr_db + 1
    assert too_much.gates[0].message.endswith("The nearest limit that it meets is 3.00x")
