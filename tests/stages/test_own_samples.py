"""Language models that write their own samples, and large ones that go block by block."""

import json
import shutil

import numpy as np
import onnx
import pytest
import scipy.special

import quantize_cli
from quantize_cli import InputError
from quantize_cli.api.jobs import job_for
from quantize_cli.graph import store
from quantize_cli.rounding.rounder import Rounder
from quantize_cli.runtime.session import Session
from tests.harness import sqnr_db
from tests.models import folders

FEW = {"samples": 24, "max_length": 72, "threads": 1}
GENRES = ["chats", "prose", "code", "other languages"]


@pytest.fixture
def chat(tmp_path):
    return folders.with_bytes_as_tokens(folders.causal(tmp_path / "lm", layers=3))


@pytest.fixture
def large(monkeypatch, tmp_path):
    monkeypatch.setattr("quantize_cli.blocks.cut.BLOCK_BYTES", 200_000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def own_ids(source, **options):
    samples = job_for(source, None, None, FEW | options).samples
    return [feed["input_ids"][0] for feed in (*samples.calibration, *samples.check)]


def divergence(source, output, rows):
    before, after = (
        scipy.special.log_softmax(folders.prompt_logits(x / "model.onnx", rows), axis=-1)
        for x in (source, output)
    )
    return (np.exp(before) * (before - after)).sum(-1).mean()


def test_with_no_data_the_model_writes_each_genre_and_is_judged_on_each(chat, cli):
    flags = "--samples", 24, "--max-length", 72, "--report", chat.with_name("r.json")
    done = cli(chat, "--weights", "int4", *flags)
    assert done.returncode == 0
    assert "24 samples from the model's own writing" in done.stdout
    assert "calibrated on 18, checked on 6 samples held out" in done.stdout
    (result,) = json.loads(chat.with_name("r.json").read_text())["results"]
    checked = job_for(chat, None, None, FEW).samples.check
    assert list(result["agreement"]["kl_by_kind"]) == GENRES
    for genre, printed in result["agreement"]["kl_by_kind"].items():
        rows = [x.read()["input_ids"][0] for x in checked.samples if x.genre == genre]
        assert printed == pytest.approx(divergence(chat, chat.with_name("lm.int4"), rows), rel=0.25)
        assert f"{genre} {printed:.3g}" in done.stdout


def test_its_texts_follow_the_seed_and_are_the_models_own(chat):
    first, again, other = own_ids(chat), own_ids(chat), own_ids(chat, seed=1)
    assert np.array_equal(first, again)
    assert len({ids.tobytes() for ids in (*first, *other)}) > 40
    logits = folders.prompt_logits(chat / "model.onnx", first[-1])[0, -20:-1]
    drawn = np.take_along_axis(logits, first[-1][-19:, None], 1)
    assert 0 < (logits > drawn).sum(axis=1).max() < 64


def test_an_export_with_a_fixed_batch_writes_the_same_texts_one_by_one(chat):
    together, model = own_ids(chat, samples=6, max_length=40), onnx.load(chat / "model.onnx")
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, chat / "model.onnx")
    assert np.array_equal(own_ids(chat, samples=6, max_length=40), together)


def test_beside_a_users_texts_its_own_calibrate_but_never_judge_a_gate(chat, tmp_path):
    folders.sentences(texts := tmp_path / "texts.txt", 60, 20)
    samples = job_for(chat, texts, None, FEW).samples
    assert {x.genre for x in (*samples.check.samples, *samples.choose.samples)} == {None}
    assert (len(samples.calibration), len(samples.own_check)) == (18 + 9, 3)
    assert set(samples.fit) >= set(range(18, 27))
    result = quantize_cli.quantize(chat, texts, min_agreement=1, **FEW)
    assert len(result.agreement.kl_by_kind) >= 3
    assert any("9 of the calibration samples are the model's own" in x for x in result.notes)


def test_a_model_that_learns_its_positions_is_calibrated_and_judged_on_all_of_them(tmp_path):
    source = folders.with_bytes_as_tokens(folders.causal(tmp_path / "gpt", positions=400))
    (source / "generation_config.json").write_text('{"n_positions": 400}')
    result = quantize_cli.quantize(source, samples=24, min_agreement=1, threads=1)
    rows = np.random.default_rng(0).integers(3, 200, (2, 400))
    found = divergence(source, tmp_path / "gpt.int8", rows)
    assert found < 3 * result.agreement.kl_by_kind["long texts"] < 0.03


def test_a_large_model_is_never_open_whole_and_its_figures_hold(chat, large, monkeypatch):
    opened, init = [], Session.__init__

    def noting(self, model, *args, **options):
        if hasattr(model, "graph"):
            weights = (x.const_value for x in model.graph.initializers.values())
            opened.append(sum(x.nbytes for x in weights))
        init(self, model, *args, **options)

    monkeypatch.setattr(Session, "__init__", noting)
    result = quantize_cli.quantize(chat, weights="int4", **FEW)
    assert max(opened) < result.size.float_bytes * 0.6
    assert result.speed.float_ms > result.speed.phases["prompt"].float_ms > 0
    rows = [x["input_ids"][0] for x in job_for(chat, None, None, FEW).samples.check]
    found = divergence(chat, chat.with_name("lm.int4"), rows)
    assert result.agreement.figures["KL divergence"] == pytest.approx(found, rel=0.1)


def test_a_large_model_is_judged_on_answers_to_short_prompts_too(chat, large, tmp_path):
    (tmp_path / "asked.jsonl").write_text(
        "".join(f'{{"messages": [{{"role": "user", "content": "{n}?"}}]}}\n' for n in range(10, 14))
    )
    result = quantize_cli.compare(chat, chat, tmp_path / "asked.jsonl", threads=1)
    assert result.agreement.count > 4 * (len("w7 10? w8") + 8)
    assert result.agreement.percent == 100


def test_a_stopped_run_resumes_and_writes_the_same_bytes(chat, large, tmp_path, monkeypatch):
    rounded, round_one, most = [], Rounder.round, [np.inf]

    def counting(self, layer, *args):
        if self.rows is not None and layer.is_product:
            if len(rounded) >= most[0]:
                raise KeyboardInterrupt
            rounded.append(layer.name)
        return round_one(self, layer, *args)

    def run(name):
        rounded.clear()
        quantize_cli.quantize(chat, output=tmp_path / name, weights="int4", **FEW)
        return len(rounded), (tmp_path / name / "model.onnx").read_bytes()

    monkeypatch.setattr(Rounder, "round", counting)
    every, whole = run("whole")
    assert not list((tmp_path / "cache/quantize").iterdir())
    most[0] = 15
    with pytest.raises(KeyboardInterrupt):
        run("resumed")
    most[0] = np.inf
    monkeypatch.setattr("quantize_cli.stages.own_samples.continued", None)
    assert run("resumed") == (every - 15, whole)


def test_a_run_without_room_on_disk_is_refused_before_any_weight_is_copied(
    chat, large, monkeypatch
):
    usage = shutil.disk_usage(chat)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(store, "StoredTensor", None)
    with pytest.raises(InputError, match=r"needs about 2\.2 GB in .* has 1\.0 GB free.* TMPDIR"):
        quantize_cli.quantize(chat, weights="int4")


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_weights_of_16_bits_get_no_lasting_float32_copy(kind, weights, chat, large, monkeypatch):
    rows = np.random.default_rng(0).integers(3, 200, (2, 20))
    exact = folders.prompt_logits(chat / "model.onnx", rows)
    folders.in_type(chat / "model.onnx", kind)
    monkeypatch.setattr(store, "_DERIVED_BYTES", 0)
    held, round_all = [], Rounder.round_all

    def noting(self, *args):
        tensors = (x.weight.tensor for x in self.layers.values() if "rotation" not in x.name)
        held.append(sum(x.size for x in tensors if not isinstance(x, store.DerivedTensor)))
        return round_all(self, *args)

    monkeypatch.setattr(Rounder, "round_all", noting)
    result = quantize_cli.quantize(chat, weights=weights, min_agreement=1, **FEW)
    assert held and not any(held)
    assert {"rotation", "smoothing"} & result.refinements.keys()
    found = folders.prompt_logits(f"{result.output}/model.onnx", rows)
    assert sqnr_db(exact, found.astype(np.float32)) > (18 if weights == "int8" else 6)
