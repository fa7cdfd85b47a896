import collections

import onnx
import pytest

from quantize_cli.prune.first_token import keep_first_token_only
from quantize_cli.runtime.session import Session
from tests.prune.encoders import MACHINE, exported, feed_for, prune


def fused(model, path):
    Session(model, MACHINE, save_optimized=(path, path.with_suffix(".data")))
    operators = [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
    return collections.Counter(kind for op in operators for kind in ("Gelu", "Norm") if kind in op)


@pytest.mark.parametrize("name", ["vit-script-eager-14", "distilbert-script-eager-14"])
def test_the_runtime_still_fuses_every_gelu_and_layer_norm(name, tmp_path):
    model = exported(name)
    feed = feed_for(model)
    pruned = prune(model, 0.7).model
    both = keep_first_token_only(pruned, feed, MACHINE)
    assert fused(both, tmp_path / "both.onnx") == {"Gelu": 3, "Norm": 7}
