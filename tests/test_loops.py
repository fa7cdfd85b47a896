"""Whole runs on folders: generation loops, and a user's driver."""

import json

import jiwer
import numpy as np
import onnx
import pytest
import scipy.special
import soundfile

import quantize_cli
from quantize_cli import InputError
from quantize_cli.graph import protos
from quantize_cli.report.page import render_html
from tests.harness import initializers, sqnr_db
from tests.models import folders

QUICK = {"threads": 1, "min_agreement": 1}
"""Every refinement, and no search."""


@pytest.fixture
def texts(tmp_path):
    folders.sentences(tmp_path / "texts.txt")
    return tmp_path / "texts.txt"


def op_types(path):
    return [node.op_type for graph in protos.graphs(onnx.load(path)) for node in graph.node]


def byte_weights(path):
    kinds = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    return sum(x.size for x in initializers(onnx.load(path), *kinds) if x.size > 4000)


def float_weights(path):
    return sum(
        x.size for x in initializers(onnx.load(path), onnx.TensorProto.FLOAT) if x.size > 4000
    )


@pytest.mark.parametrize("decoders", ["merged", "with past", "no cache"])
def test_the_unchanged_words_are_those_of_another_loop(decoders, tmp_path, texts):
    source = folders.encoder_decoder(tmp_path / "t5", decoders)
    rows = folders.sentences(tmp_path / "others.txt", 30, seed=1)
    result = quantize_cli.quantize(source, texts, eval_data=tmp_path / "others.txt", **QUICK)
    assert (result.status, result.output) == ("ok", str(tmp_path / "t5.int8"))
    before, after = (list(folders.translations(x, rows)) for x in (source, tmp_path / "t5.int8"))
    found = result.agreement
    assert (found.task, found.count) == ("generate", len(" ".join(before).split()))
    assert 50 < found.percent < 100
    # Dynamic ranges aside, the cache changes only the order of some sums.
    assert found.percent == pytest.approx(100 - 100 * jiwer.wer(before, after), abs=2)
    assert found.figures["same next token (%)"] > found.percent
    assert 0 < found.figures["KL divergence"] < 0.05
    assert [x.name for x in result.outputs] == ["logits"]
    assert list(result.speed.phases) == ["prompt", "each token"]
    assert [x.file for x in result.parts] == [
        x.name
        for x in sorted(source.glob("*.onnx"), key=lambda x: (x.name[0] == "d" and x.name) or "")
    ]
    assert sum(x.size.quantized_bytes for x in result.parts) == result.size.quantized_bytes
    assert all(x.integer_kernel for x in result.layers)
    assert not [x for x in result.warnings if "reached" in x]
    assert "each token" in render_html([result])


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_merged_decoder_stores_each_weight_and_its_tied_table_once(weights, tmp_path, texts):
    source = folders.encoder_decoder(tmp_path / "t5")
    result = quantize_cli.quantize(source, texts, output=tmp_path / "out", weights=weights, **QUICK)
    table, layers = folders.WORDS * folders.WIDTH, 11 * folders.WIDTH**2
    decoder = tmp_path / "out/decoder_model_merged.onnx"
    assert byte_weights(decoder) == table + layers // (2 if weights == "int4" else 1)
    assert float_weights(decoder) == 0
    assert result.refinements["error-feedback rounding"] >= 15
    assert result.refinements.get("smoothing", 0) >= 10 * (weights == "int8")


@pytest.mark.parametrize("decoders", ["merged", "with past"])
def test_only_the_layers_that_run_token_by_token_start_in_blocks(decoders, tmp_path, texts):
    source = folders.encoder_decoder(tmp_path / "t5", decoders)
    own, plain = (
        quantize_cli.quantize(source, texts, output=tmp_path / form, form=form, **QUICK)
        for form in ("ort", "standard")
    )
    dense = [x for x in own.layers if x.op_type == "MatMul"]
    at_once = [x.name.split("/")[0] for x in dense if x.precision != "int8-blocks"]
    # The decoder's two make the keys and values of the encoder's whole output.
    assert [name == "encoder_model" for name in at_once] == [True] * 3 + [False] * 2
    assert len(dense) == 5 + 2 * 10
    assert not any(x.raised for x in own.layers)
    assert "int8-blocks" not in {x.precision for x in plain.layers}
    files = (onnx.load(file) for file in (tmp_path / "ort").glob("*.onnx"))
    nodes = (node for file in files for graph in protos.graphs(file) for node in graph.node)
    assert {x.i for node in nodes for x in node.attribute if x.name == "block_size"} == {64}
    finer, coarser = (x.agreement.figures["KL divergence"] for x in (own, plain))
    assert finer < coarser


@pytest.mark.parametrize("table", ["int8", "float16"])
def test_a_table_is_read_from_a_smoothed_float16_head(table, tmp_path, texts):
    source = folders.causal(tmp_path / "lm")
    plain = quantize_cli.quantize(source, texts, **QUICK)
    kinds = {x.name: x.op_type for x in plain.layers if table == "float16" or x.op_type != "Gather"}
    (tmp_path / "o.toml").write_text(
        "[precision]\n" + "".join(f'"{x}" = "float16"\n' for x in kinds)
    )
    wide = quantize_cli.quantize(source, texts, overrides=tmp_path / "o.toml", **QUICK)
    assert wide.sqnr_db > 50
    assert wide.refinements["tied table"] == 1


def test_the_search_raises_branch_copies_together_and_holds_one_floor_over_both_files(
    tmp_path, texts
):
    source = folders.encoder_decoder(tmp_path / "t5")
    plain = quantize_cli.quantize(source, texts, weights="int4", **QUICK)
    floor = plain.sqnr_db + 6  # Words would be too few here to tell chance from a gain.
    held = quantize_cli.quantize(
        source, texts, weights="int4", min_sqnr=floor, **QUICK, output=tmp_path / "held"
    )
    assert held.status == "ok"
    assert held.sqnr_db >= floor
    assert {x.name.split("/")[0] for x in held.layers if x.raised} == {x.name for x in held.parts}
    assert held.size.ratio > 2.5


@pytest.mark.parametrize("layout", [folders.causal, folders.genai])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_language_model_is_judged_through_its_cache(layout, weights, tmp_path, texts):
    source, output = layout(tmp_path / "lm"), tmp_path / f"lm.{weights}"
    (source / "generation_config.json").write_text('{"max_position_embeddings": 128}')
    folders.sentences(texts, 24, 128)
    rows = folders.sentences(tmp_path / "others.txt", 6, 128, seed=1)
    result = quantize_cli.quantize(
        source, texts, eval_data=tmp_path / "others.txt", weights=weights, **QUICK
    )
    before, after = (
        scipy.special.log_softmax(folders.prompt_logits(x / "model.onnx", rows), axis=-1)
        for x in (source, output)
    )
    found, divergence = result.agreement, (np.exp(before) * (before - after)).sum(-1).mean()
    assert (found.task, found.count) == ("lm", rows.size)
    assert found.percent == pytest.approx(
        100 * np.mean(before.argmax(-1) == after.argmax(-1)), abs=1
    )
    assert found.figures["KL divergence"] == pytest.approx(divergence, rel=0.05)
    assert divergence < (0.01 if weights == "int8" else 0.15)
    surprise = -np.take_along_axis(after[:, :-1], rows[:, 1:, None], -1).mean()
    assert result.task.quantized_score == pytest.approx(np.exp(surprise), rel=0.01)
    written = op_types(output / "model.onnx")
    assert "GroupQueryAttention" in written
    assert ("MatMulNBits" in written) == (weights == "int4")
    assert result.refinements["tied table"] == 1
    assert result.quantized_share == 1
    assert all(x.integer_kernel for x in result.layers)
    assert {x.name for x in output.iterdir()} == {x.name for x in source.iterdir()} | {
        "quantize_manifest.json"
    }


def test_a_language_model_also_writes_and_can_be_held_to_its_words(tmp_path, texts):
    source = folders.causal(tmp_path / "lm")
    by_token = quantize_cli.quantize(source, texts, **QUICK)
    by_word = quantize_cli.compare(source, by_token.output, texts, task="generate", threads=1)
    assert 0 < by_token.agreement.figures["unchanged words (%)"] <= 100
    assert by_word.agreement.measure == "unchanged words"
    assert 30 * 14 < by_word.agreement.count <= 40 * 16
    same = quantize_cli.compare(source, source, texts, task="generate", threads=1)
    assert same.agreement.percent == 100


@pytest.mark.parametrize(
    "options", [{"form": "standard"}, {"method": "kl"}, {"target": "openvino"}]
)
def test_other_forms_write_none_of_onnxruntimes_operators(options, tmp_path, texts):
    result = quantize_cli.quantize(folders.causal(tmp_path / "lm"), texts, **options, **QUICK)
    assert result.agreement.percent > 80
    assert {node.domain for node in onnx.load(tmp_path / "lm.int8/model.onnx").graph.node} == {""}


def test_speech_in_a_transformers_js_folder_with_transcripts(tmp_path):
    source = folders.encoder_decoder(tmp_path / "whisper", speech=True, place="onnx")
    (source / "onnx/encoder_model_quantized.onnx").write_bytes(b"never read")
    (clips := tmp_path / "clips").mkdir()
    for number, wave in enumerate(np.random.default_rng(0).normal(0, 0.1, (20, 16000))):
        soundfile.write(
            clips / f"{number}.wav", wave * np.sin(np.arange(16000) / (90 + 70 * number)), 16000
        )
    labels = tmp_path / "said.csv"
    labels.write_text("file,text\n" + "".join(f"{n}.wav,Never said.\n" for n in range(20)))
    result = quantize_cli.quantize(source, clips, labels=labels, **QUICK)
    assert [x.file for x in result.parts] == [
        "onnx/encoder_model.onnx",
        "onnx/decoder_model_merged.onnx",
    ]
    assert "Passed over: onnx/encoder_model_quantized.onnx." in result.notes[0]
    assert not (tmp_path / "whisper.int8/onnx/encoder_model_quantized.onnx").exists()
    assert result.task.name == "word error rate"
    assert result.task.float_score == result.agreement.count / (2 * result.task.samples)
    assert any("itself gets" in x for x in result.warnings)


def test_a_sentence_transformers_folder_is_one_call(tmp_path, texts):
    source = folders.sentence_encoder(tmp_path / "minilm")
    result = quantize_cli.quantize(source, texts, **QUICK)
    assert (result.agreement.task, result.speed.phases) == ("embed", {})
    assert (tmp_path / "minilm.int8/1_Pooling/config.json").is_file()
    assert "com.microsoft" not in {
        x.domain for x in onnx.load(tmp_path / "minilm.int8/onnx/model.onnx").graph.node
    }


def test_one_file_of_a_genai_folder_takes_its_head_size_from_the_config(tmp_path, texts):
    model = folders.genai(tmp_path / "lm") / "model.onnx"
    assert quantize_cli.quantize(model, texts, effort="fast").status == "ok"


def test_weights_alone_need_no_data(tmp_path):
    result = quantize_cli.quantize(folders.encoder_decoder(tmp_path / "t5"), weights="int4")
    assert (result.status, result.agreement) == ("ok", None)
    assert result.size.ratio > 4
    assert "right" in result.unmet


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune_tokens": 0.5}, "--prune-tokens is for one file"),
        ({"target": "qnn"}, "static shapes"),
        ({"state": "a=b"}, "--state is for one file"),
        ({"task": "lm"}, "Use --task generate"),
        ({"form": "ort", "target": "tensorrt"}, "--form ort cannot go with --target tensorrt"),
    ],
)
def test_options_that_do_not_fit_a_loop(options, message, tmp_path, texts):
    with pytest.raises(InputError, match=message):
        quantize_cli.quantize(folders.encoder_decoder(tmp_path / "t5"), texts, **options)


DRIVERS = """
import numpy as np

def sound(models, sample):
    x = np.load(sample)
    name = models["first"].get_inputs()[0].name
    assert [y.name for y in models["second"].get_outputs()] == ["y"]
    rows = [models["first"].run(None, {name: row[None]})[0] for row in x]
    return models["second"].run(["y"], {"x": np.concatenate(rows)})[0].ravel()

def words(models, sample):
    x = np.random.default_rng(list(sample.encode())).normal(size=(9, 128)).astype("f")
    for model in models.values():
        (x,) = model.run(None, {"x": x})
    return " ".join(f"w{n}" for n in x.argmax(axis=1))

def mistaken(models, sample):
    return models["third"]

def misfed(models, sample):
    return models["first"].run(None, {"x": np.zeros((1, 3), "f")})

def silent(models, sample):
    pass
"""


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(DRIVERS)
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/README.md").write_text("Not a sample.")
    for number, clip in enumerate(np.random.default_rng(0).normal(size=(20, 16, 128))):
        np.save(tmp_path / f"clips/{number}.npy", clip.astype(np.float32))
    return folders.two_steps(tmp_path / "steps")


def test_a_users_driver_runs_both_files(pipeline, cli):
    done = cli("steps/", "--driver", "job.py:sound", "--data", "clips", "--json", "-o", "out/")
    (result,) = json.loads(done.stdout)["results"]
    assert (done.returncode, [x["name"] for x in result["parts"]]) == (0, ["first", "second"])
    namespace = {}
    exec(DRIVERS, namespace)
    before, after = (
        [
            namespace["sound"](
                {n: folders.session(f"{x}/{n}.onnx") for n in ("first", "second")}, f"clips/{k}.npy"
            )
            for k in range(20)
        ]
        for x in ("steps", "out")
    )
    assert 25 < sqnr_db(before, after) < 60
    assert result["sqnr_db"] == pytest.approx(sqnr_db(before, after), abs=2)
    compared = quantize_cli.compare(
        "steps", "out", "clips", driver=namespace["sound"], task="audio"
    )
    assert compared.agreement.figures["SI-SDR (dB)"] == pytest.approx(sqnr_db(before, after), abs=1)


def test_a_driver_that_returns_text_is_searched_by_its_words(pipeline, texts):
    options = {"driver": "job.py:words", "weights": "int4", "threads": 1}
    plain = quantize_cli.quantize(pipeline, texts, min_agreement=1, **options)
    held = quantize_cli.quantize(pipeline, texts, min_agreement=90, **options)
    assert (plain.agreement.task, plain.agreement.count) == ("generate", 90)
    assert plain.agreement.low < 90 <= held.agreement.low
    assert len({x.harm_db for x in held.layers}) == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mistaken", "job.py:mistaken: raised KeyError: 'third' (line 18)"),
        ("misfed", "The call came from job.py:misfed (line 21)"),
        ("silent", "job.py:silent: returned NoneType"),
        ("absent", "has no function absent"),
    ],
)
def test_a_fault_in_the_driver_is_reported_as_the_users(name, message, pipeline, cli):
    done = cli("steps", "--driver", f"job.py:{name}", "--data", "clips")
    assert done.returncode == 2
    assert message in " ".join(done.stderr.split())


def test_a_folder_with_no_known_loop_lists_its_files(pipeline, cli):
    done = cli("steps", "--data", "clips")
    assert done.returncode == 2
    assert "first.onnx, second.onnx" in done.stderr
    assert "--driver" in done.stderr


def test_tune_may_put_a_loops_layers_into_blocks(tmp_path, texts, monkeypatch):
    monkeypatch.setattr("quantize_cli.search.tune.time_interleaved", lambda *_: np.array([[2, 1]]))
    result = quantize_cli.quantize(folders.causal(tmp_path / "lm"), texts, tune=True, **QUICK)
    moved = [x for x in result.layers if "--tune" in (x.reason or "")]
    assert moved
    assert {(x.precision, x.kernel) for x in moved} == {("int8-blocks", "MatMulNBits")}


def test_four_bits_without_a_gate_spend_a_fifth_of_the_weights_on_the_worst(tmp_path, texts):
    source = folders.causal(tmp_path / "lm", layers=5)
    plain = quantize_cli.quantize(source, texts, weights="int4", **QUICK)
    spent = quantize_cli.quantize(source, texts, weights="int4", threads=1)
    # The tied head may have 8 bits besides, or leave its bytes to the others.
    head = folders.WORDS * folders.WIDTH
    small = sum(x.parameters for x in plain.layers if x.precision == "int4") - head
    assert 0.1 < (sum(x.parameters for x in spent.layers if x.raised) - head) / small <= 0.2
    before, after = (x.agreement.figures["KL divergence"] for x in (plain, spent))
    assert after < 0.75 * before


def test_two_padded_chats_each_add_several_tokens_to_their_cache(tmp_path, texts):
    source = folders.causal(tmp_path / "lm")
    quantize_cli.quantize(source, texts, **QUICK)
    turns = [np.random.default_rng(n).integers(10, folders.WORDS, (2, n)) for n in (16, 1, 9, 1)]
    turns[0][1, :5] = turns[2][0, :2] = 0
    files = source / "model.onnx", tmp_path / "lm.int8/model.onnx"
    assert "MultiHeadAttention" in op_types(files[1])
    assert sqnr_db(*(folders.turn_logits(file, turns) for file in files)) > 20


def test_an_adapters_weights_can_still_be_fed(tmp_path, texts):
    source, rng = folders.causal(tmp_path / "lm", adapter=True), np.random.default_rng(0)
    quantize_cli.quantize(source, texts, threads=1)
    shapes = {"A": (folders.WIDTH, 8), "B": (8, folders.WIDTH)}
    adapter = {
        f"{layer}.lora_{part}": rng.normal(0, 0.1, shape).astype("f")
        for layer in range(2)
        for part, shape in shapes.items()
    }
    turns = [rng.integers(10, folders.WORDS, (1, n)) for n in (30, 1)]
    (plain, adapted), (plain_after, adapted_after) = (
        [folders.turn_logits(folder / "model.onnx", turns, more) for more in ((), adapter)]
        for folder in (source, tmp_path / "lm.int8")
    )
    assert sqnr_db(plain, adapted) < 10
    assert min(sqnr_db(plain, plain_after), sqnr_db(adapted, adapted_after)) > 20


def test_a_sliding_windows_cache_starts_as_a_buffer_of_its_size(tmp_path, texts):
    source = folders.genai(tmp_path / "lm", window=8)
    assert quantize_cli.quantize(source, texts, **QUICK).agreement.percent > 85
    alone = quantize_cli.quantize(source / "model.onnx", texts, effort="fast", min_sqnr=10)
    assert alone.status == "ok"
