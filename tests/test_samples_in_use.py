"""Whole runs whose samples, taken as they are saved, would not be what the model gets in use."""

import json
import shutil

import numpy as np
import onnx
import pytest

import quantize_cli
from quantize_cli import InputError
from tests.harness import run, session_of, sqnr_db
from tests.models import folders
from tests.models.networks import net


def spelled(tokens):
    return " ".join(f"w{token}" for token in tokens)


def test_a_reranker_is_right_on_pairs_with_no_flag(tmp_path):
    source = folders.reranker(tmp_path / "reranker")
    rows = np.random.default_rng(0).integers(10, folders.WORDS, (128, 30))
    records = ({"query": spelled(x[:6]), "document": spelled(x[6:])} for x in rows[:64])
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = quantize_cli.quantize(source, tmp_path / "pairs.jsonl", threads=1)
    feed = {"input_ids": rows[64:], "token_type_ids": np.tile(np.arange(30) >= 6, (64, 1)) * 1}
    files = (folder / "onnx/model.onnx" for folder in (source, tmp_path / "reranker.int8"))
    found = sqnr_db(*(folders.session(file).run(None, feed) for file in files))
    assert found == pytest.approx(result.outputs[0].pooled_sqnr_db, abs=3) and found > 28


def recurrent(state="state"):
    n = net()
    x, h = n.input("frame", (1, 32)), n.input(state, (1, 64))
    total = n.op("Add", n.dense(x, 32, 64), n.op("MatMul", h, n.weight(64, 64, axis=1) * 0.6))
    n.output(n.op("Tanh", total, out="carried"), (1, 64))
    return n.done(n.dense("carried", 64, 16), (1, 16), lambda _: {})[0]


def frames(count, state="state"):
    values = np.random.default_rng(count).standard_normal((count, 32), "f")
    return {"frame": values, state: np.zeros((count, 64), "f")}


def test_samples_whose_state_is_always_zero_are_run_as_a_stream():
    done = run((recurrent(), frames(256)), min_sqnr=25)

    def streamed(model):
        session, state = session_of(model), np.zeros((1, 64), "f")
        for frame in frames(200)["frame"]:
            y, state = session.run(None, {"frame": frame[None], "state": state})
            yield y

    assert done.result.status == "ok"
    assert sqnr_db(list(streamed(done.source)), list(streamed(done.model))) > 25


@pytest.mark.parametrize(("count", "state"), [(24, "state"), (256, "input_3")])
def test_a_zero_state_that_cannot_be_streamed_passes_no_gate(count, state):
    (gate,) = run((recurrent(state), frames(count, state)), min_sqnr=5).result.gates
    assert (gate.passed, gate.message) == (
        False,
        f"the state '{state}' is zero in every sample: no evidence",
    )


@pytest.mark.parametrize("cell", ["NaN", "", "inf"])
def test_a_pair_with_no_score_is_named_by_its_line(tmp_path, cell):
    source, texts = folders.sentence_encoder(tmp_path / "minilm"), tmp_path / "texts.txt"
    folders.sentences(texts)
    (tmp_path / "pairs.csv").write_text(f"sentence1,sentence2,score\nw1,w2,{cell}\nw3,w4,1\n")
    with pytest.raises(InputError, match="line 2: has no score"):
        quantize_cli.quantize(source, texts, eval_data=tmp_path / "pairs.csv")


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize("name", ["config.json", "1_Pooling/config.json"])
def test_a_config_that_cannot_be_read_is_named(tmp_path, tiny_proto, tiny_samples, name, is_link):
    onnx.save(tiny_proto, tmp_path / "model.onnx")
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.symlink_to("gone") if is_link else path.write_text("{")
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        quantize_cli.quantize(tmp_path / "model.onnx", tiny_samples)


def test_a_model_with_no_head_gets_the_two_texts_of_a_row_apart(tmp_path):
    source = folders.sentence_encoder(tmp_path / "e5")
    shutil.rmtree(source / "1_Pooling")
    (tmp_path / "rows.csv").write_text("query,passage\nw1 w2,w3 w4\nw5 w6,w7 w8\n")
    result = quantize_cli.quantize(source, tmp_path / "rows.csv", effort="fast")
    assert result.data.calibration_samples == 4
