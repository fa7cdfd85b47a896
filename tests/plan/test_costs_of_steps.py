from quantize_cli.graph.load import read_model
from quantize_cli.plan.costs import AVX2
from quantize_cli.plan.layers import find_layers
from tests.models.networks import net


def test_float_compute_beats_blocks_on_a_prompt_but_not_where_tokens_follow_one_by_one():
    n = net()
    model, _ = n.done(n.dense(n.input("x", (128, 512)), 512, 512), (128, 512))
    (layer,) = find_layers(read_model(model, lambda *_: None).model).values()
    prompt, chat = (
        AVX2.times(layer, 128 * layer.parameters, 0, steps=steps).by_precision for steps in (0, 16)
    )
    assert prompt["weights"] < prompt["int8-blocks"] and chat["weights"] > chat["int8-blocks"]
