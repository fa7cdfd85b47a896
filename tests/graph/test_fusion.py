import numpy as np
import pytest

import quantize_cli
from quantize_cli.graph.fusion.attention import with_fused_attention
from quantize_cli.graph.prepare import prepare
from quantize_cli.graph.save import DataFiles, write_checked
from quantize_cli.stages.load import load_model
from tests.models import folders


@pytest.mark.parametrize("branches", [False, True])
def test_fused_attention_gives_the_same_logits_for_a_left_padded_batch_and_its_next_steps(
    tmp_path, branches
):
    plain = folders.causal(tmp_path / "lm") / "model.onnx"
    fused, count = with_fused_attention(prepare(load_model(plain).model), branches)
    write_checked(fused, tmp_path / "fused.onnx", DataFiles())
    assert count == 2
    assert not {"Softmax", "Neg", "Concat"} & {
        x.op_type for x in fused.graph if "present" in x.outputs[0].name or x.op_type != "Concat"
    }
    ids = np.random.default_rng(0).integers(10, folders.WORDS, (3, 11))
    mask = (np.arange(11) >= np.array([[0], [3], [6]])).astype(np.int64)
    places = (mask.cumsum(1) - 1).clip(0)

    def last_logits(path):
        loaded, cache, found = folders.session(path), {}, []
        for part in (slice(0, 7), slice(7, 8), slice(8, 11)):
            known = {
                "input_ids": ids[:, part],
                "attention_mask": mask[:, : part.stop],
                "position_ids": places[:, part],
            }
            empty = np.zeros((3, folders.KV_HEADS, 0, folders.SIZE), np.float32)
            feed = {x.name: (known | cache).get(x.name, empty) for x in loaded.get_inputs()}
            outputs = dict(
                zip((y.name for y in loaded.get_outputs()), loaded.run(None, feed), strict=True)
            )
            cache = {name.replace("present", "past_key_values"): y for name, y in outputs.items()}
            found.append(outputs["logits"][:, -1])
        return np.array(found)

    assert last_logits(tmp_path / "fused.onnx") == pytest.approx(last_logits(plain), abs=1e-3)


def test_a_match_that_changes_the_answer_is_left_unfused(tmp_path):
    source = folders.causal(tmp_path / "lm", second_half_first=True)
    folders.sentences(tmp_path / "texts.txt")
    result = quantize_cli.quantize(source, tmp_path / "texts.txt", effort="fast", samples=4)
    assert any("left as exported" in note for note in result.notes)
    assert result.agreement.figures["KL divergence"] < 0.1
