from types import SimpleNamespace

import numpy as np
import pytest

from quantize_cli.plan.choose import stored
from quantize_cli.plan.costs import VNNI
from quantize_cli.search import tune
from quantize_cli.stages import calibrate, search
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


def test_a_depthwise_network_that_the_floor_would_mix_computes_in_float(monkeypatch):
    monkeypatch.setattr(stand_in, "processor_kind", lambda: "vnni")
    case = thin_depthwise(56)
    assert set(run(case, min_sqnr=10).precisions) == {"int8"}
    stricter = run(case, min_sqnr=30)
    assert set(stricter.precisions) == {"weights"}
    assert all("the rest is faster there too" in x.reason for x in stricter.result.layers)


@pytest.mark.parametrize(("raised", "is_slow"), [((0,), False), ((0, 2, 4), True)])
def test_a_mix_is_slow_by_how_often_it_converts(monkeypatch, raised, is_slow):
    drafts, choose = [], calibrate.choices_for_speed
    monkeypatch.setattr(calibrate, "choices_for_speed", lambda *x: drafts.append(x) or choose(*x))
    run(thin_depthwise(96), effort="fast", form="qdq")
    draft, work, *_ = drafts[0]
    mixed = stored(draft.choices, [list(draft.layers)[index] for index in raised], "")
    assert VNNI.slow_when_mixed(draft.layers, work, mixed) == is_slow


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
