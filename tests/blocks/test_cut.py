import numpy as np
import onnx_ir as ir
import pytest

from quantize_cli.blocks.cache import BlockInputs
from quantize_cli.blocks.cut import cut
from quantize_cli.graph.prepare import prepare
from quantize_cli.runtime import session
from quantize_cli.runtime.session import Machine, Session
from tests.harness import run
from tests.models import traps
from tests.models.networks import language_model, residual_cnn
from tests.models.verdicts import CASES

MODELS = residual_cnn, language_model, traps.CASES["if_branches"], lambda: CASES["nms_rows"](11)


def is_layer(node):
    return node.op_type in ("Conv", "MatMul", "Gemm")


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.parametrize("load", [1, 3])
def test_the_blocks_in_turn_give_the_models_outputs(case, load):
    proto, (sample, *_) = case()
    model, inputs, found = prepare(ir.from_proto(proto)), BlockInputs([sample]), {}
    for block in cut(model, is_layer, load):
        found |= Session(block.model, Machine()).run(inputs.feed(block, 0))
        inputs.advance(block, 0, found)
    for name, exact in Session(model, Machine()).run(sample).items():
        np.testing.assert_allclose(found[name], exact, rtol=1e-3, atol=1e-3)


def test_cuts_fall_where_one_tensor_crosses():
    blocks = cut(prepare(ir.from_proto(residual_cnn()[0])), is_layer, 2)
    assert [len(block.passes_on) for block in blocks] == [1, 0]


def test_a_large_model_is_never_whole_in_a_session_before_the_check(monkeypatch):
    whole, opened, start = run(residual_cnn(), min_sqnr=53), [], Session.__init__

    def noting(self, model, *args, **options):
        if isinstance(model, ir.Model) and (count := sum(map(is_layer, model.graph))):
            opened.append(count)
        start(self, model, *args, **options)

    monkeypatch.setattr("quantize_cli.blocks.cut.BLOCK_BYTES", 5000)
    monkeypatch.setattr(session.Session, "__init__", noting)
    monkeypatch.setattr("quantize_cli.stages.verify._obey_rules", lambda *_: opened.append("check"))
    by_blocks = run(residual_cnn(), min_sqnr=53)
    assert max(opened[: opened.index("check")]) <= 3
    found, wanted = ([x.harm_db for x in done.result.layers] for done in (by_blocks, whole))
    assert by_blocks.result.status == "ok" and found == pytest.approx(wanted, abs=1)
    assert any(layer.raised for layer in by_blocks.result.layers)
