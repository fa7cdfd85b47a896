"""Whole runs that a task judges and steers."""

import json

import jiwer
import numpy as np
import onnx
import pytest
import pytrec_eval
import scipy.special
import scipy.stats
import soundfile
from PIL import Image

import quantize_cli
from quantize_cli import InputError
from quantize_cli.report.analysis import analysis_text
from quantize_cli.report.page import render_html
from tests.harness import outputs_of, run
from tests.models import jobs

LETTERBOX = {"pixel_range": 1, "resize": "letterbox", "effort": "fast"}


def same_class(done, feeds):
    before, after = (outputs_of(model, feeds) for model in (done.source, done.model))
    return 100 * np.mean(
        [a[0].argmax() == b[0].argmax() for a, b in zip(before, after, strict=True)]
    )


def test_the_task_steers_and_its_figure_is_true():
    case, others = (
        (jobs.stack(30.0), jobs.noise(128, "h0", 1, 48)),
        jobs.noise(250, "h0", 1, 48, seed=1),
    )
    options = {"task": "classify", "eval_data": others, "form": "qdq", "min_agreement": 90}
    plain, held = run(case, effort="fast", **options), run(case, **options)
    assert plain.result.status == "gate_missed" and held.result.status == "ok"
    assert held.result.agreement.percent == pytest.approx(same_class(held, others))
    assert sum(x.integer_kernel for x in held.result.layers) >= 3


def test_a_low_sqnr_costs_nothing_where_the_answers_hold():
    model, rng = jobs.reader(), np.random.default_rng(0)
    feeds = [jobs.spoken(rng.choice(list(jobs.LETTERS), 20), rng) for _ in range(48)]
    result = run((model, feeds), weights="int4", block_size=32, task="ctc", effort="fast").result
    assert result.agreement.percent == 100 and "right" not in result.unmet
    case = jobs.stack(30.0), jobs.noise(128, "h0", 1, 48)
    loose = run(case, task="classify", min_agreement=20).result
    assert loose.sqnr_db < 20 and "right" not in loose.unmet
    assert all(layer.integer_kernel for layer in loose.layers)
    assert run(case, task="classify", min_agreement=20, min_sqnr=20).result.sqnr_db > 20


def test_a_needless_precaution_is_taken_back():
    rng = np.random.default_rng(0)
    model = jobs.model_of(
        "(float[1, 256, 8, 8] x) => (float[1, 256, 1, 1] y)",
        "a = Conv(x, w)  b = Exp(a)  y = GlobalAveragePool(b)",
        w=jobs.mixing(rng, 256)[0].reshape(256, 256, 1, 1),
    )
    feeds = [
        {"x": (rng.normal(size=(1, 256, 1, 1)) + x["x"] / 9).astype("f4")}
        for x in jobs.noise(96, "x", 1, 256, 8, 8)
    ]
    assert run((model, feeds), form="qdq").precisions == ["weights"]
    assert run((model, feeds), form="qdq", task="classify", min_agreement=70).precisions == ["int8"]


def test_outputs_that_nobody_reads_raise_no_layer():
    model, feeds = jobs.stack(30.0), jobs.noise(64, "h0", 1, 48)
    done = run((model, feeds), outputs="oth*", form="qdq")
    assert [x.name for x in done.result.outputs] == ["other"]
    assert not any(x.raised for x in done.result.layers) and len(done.model.graph.output) == 2
    assert any(x.raised for x in run((model, feeds), form="qdq").result.layers)
    with pytest.raises(InputError, match=r"matches no output.* Those are logits, other"):
        run((model, feeds), outputs="boxes")


def test_too_few_samples_are_a_warning_and_enough_are_held_out():
    few, many = (
        run((jobs.stack(), jobs.noise(n, "h0", 1, 48)), task="classify", effort="fast").result
        for n in (20, 256)
    )
    assert any("too few decisions" in warning for warning in few.warnings)
    assert many.agreement.count == 128 and not any("too few" in x for x in many.warnings)


def test_a_gate_with_no_task_names_the_likely_one():
    with pytest.raises(InputError, match=r"needs a task.* Give --task classify"):
        run((jobs.stack(), jobs.noise(20, "h0", 1, 48)), min_agreement=90)


def test_analyze_ranks_by_the_task():
    feeds = jobs.noise(96, "h0", 1, 48)
    analysis = quantize_cli.analyze(jobs.stack(30.0), feeds, task="classify", form="qdq")
    assert analysis.layers[0].name == "dense0" and analysis.layers[-1].alone_db == 200
    assert analysis.agreement.percent < 98 <= analysis.layers[-1].cumulative_percent
    assert "98% agreement, met with" in analysis_text(analysis) and "dense0" in analysis.overrides


@pytest.fixture
def pictures(tmp_path):
    objects = jobs.scenes(tmp_path / "val", 12)
    jobs.scenes(tmp_path / "train", 16, seed=1)
    (tmp_path / "labels").mkdir()
    for number, rows in objects.items():
        lines = (
            f"{k} {(x + w / 2) / 128} {(y + h / 2) / 96} {w / 128} {h / 96}"
            for k, x, y, w, h in rows
        )
        (tmp_path / f"labels/{number}.txt").write_text("\n".join(lines))
    coco = {
        "images": [
            {"id": n, "file_name": f"val/{n}.png", "width": 128, "height": 96} for n in objects
        ],
        "annotations": [
            {"image_id": n, "category_id": 10 * kind + 3, "bbox": box}
            for n, rows in objects.items()
            for kind, *box in rows
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    return tmp_path


@pytest.mark.parametrize("labels", ["labels", "coco.json"])
@pytest.mark.parametrize(
    ("layout", "resize"), [("yolov8", "letterbox"), ("yolov5", "letterbox-corner")]
)
def test_boxes_are_scored_through_the_resize(pictures, layout, resize, labels):
    options = LETTERBOX | {
        "resize": resize,
        "eval_data": pictures / "val",
        "labels": pictures / labels,
    }
    result = run((jobs.detector(layout), pictures / "train"), decode=layout, **options).result
    assert (result.task.name, result.task.float_score, result.task.quantized_score) == ("mAP", 1, 1)
    assert (result.agreement.percent, result.agreement.count) == (100, 48)
    assert render_html([result]).count('src="data:image/jpeg') == 8


def test_compare_fails_a_detector_that_lost_its_boxes(pictures, cli):
    good, bad = jobs.detector(author="Ultralytics", task="detect"), jobs.detector()
    bad.graph.initializer[2].CopyFrom(
        onnx.numpy_helper.from_array(np.array([2] * 4 + [-7] * 3, "f4"), "bias")
    )
    onnx.save(good, pictures / "good.onnx"), onnx.save(bad, pictures / "bad.onnx")
    flags = (
        "--data",
        pictures / "val",
        "--pixel-range",
        "1",
        "--resize",
        "letterbox",
        "--min-agreement",
        "80",
        "--json",
    )
    for other, code in (("good", 0), ("bad", 1)):
        done = cli("compare", pictures / "good.onnx", pictures / f"{other}.onnx", *flags)
        (result,) = json.loads(done.stdout)["results"]
        assert done.returncode == code and result["agreement"]["task"] == "detect"
        assert any("Ultralytics metadata" in note for note in result["notes"])


def test_pictures_with_no_object_miss_the_gate(pictures):
    result = run(
        (jobs.detector(), pictures / "train"),
        decode="yolov8",
        min_agreement=1,
        **LETTERBOX | {"pixel_range": None, "std": 2550},
    ).result
    assert result.status == "gate_missed" and "no boxes on any sample" in result.gates[0].message


def test_labels_that_match_no_picture_are_refused(pictures):
    for path in list((pictures / "labels").iterdir()):
        path.rename(path.with_stem(f"other{path.stem}"))
    with pytest.raises(
        InputError, match=r"none of its 12 entries, such as other0.txt,.* Expected a COCO"
    ):
        run(
            (jobs.detector(), pictures / "val"),
            decode="yolov8",
            labels=pictures / "labels",
            **LETTERBOX,
        )


def test_a_decoder_of_the_users_is_used_and_blamed(pictures):
    (pictures / "own.py").write_text(
        "def boxes(outputs):\n"
        "    rows = outputs['y'][0].T\n"
        "    corners = rows[:, [0, 1, 0, 1]] + [-4, -4, 4, 4]\n"
        "    return corners, rows[:, 4:].max(1), rows[:, 4:].argmax(1)\n"
        "def broken(outputs):\n"
        "    return outputs['nothing']\n"
    )
    case, options = (
        (jobs.detector(), pictures / "train"),
        LETTERBOX | {"eval_data": pictures / "val", "labels": pictures / "labels"},
    )
    assert run(case, decode=f"{pictures}/own.py:boxes", **options).result.task.float_score == 1
    with pytest.raises(InputError, match=r"raised KeyError: 'nothing' \(line 6\)"):
        run(case, decode=f"{pictures}/own.py:broken", **options)


@pytest.mark.parametrize("is_reduced", [False, True])
def test_masks_are_scored_through_the_resize(pictures, is_reduced):
    weight = np.vstack([np.zeros(3), 9 * np.eye(3)])[..., None, None]
    model = jobs.model_of(
        "(float[1, 3, 64, 64] x) => (float[1, 4, 64, 64] y)",
        "y = Conv(x, w, b)",
        w=weight + 0.01,
        b=[6.0, 0, 0, 0],
    )
    (pictures / "masks").mkdir()
    for path in (pictures / "val").iterdir():
        pixels = np.asarray(Image.open(path))
        mask = (pixels.argmax(axis=2) + 1) * (pixels.max(axis=2) > 128)
        mask += is_reduced
        mask[:8] = 0 if is_reduced else 255
        Image.fromarray(mask.astype(np.uint8)).save(pictures / "masks" / path.name)
    options = LETTERBOX | {"eval_data": pictures / "val", "labels": pictures / "masks"}
    settings = {"do_rescale": True, "do_reduce_labels": is_reduced}
    options["preprocess"] = pictures / "settings.json"
    options["preprocess"].write_text(json.dumps(settings))
    result = run((model, pictures / "train"), task="segment", **options).result
    assert result.task.float_score > 0.995 and result.agreement.percent > 98  # Resizing blurs edges


def test_the_character_error_rate_is_jiwers(tmp_path):
    rng = np.random.default_rng(0)
    said = [" ".join("".join(rng.choice(list(jobs.LETTERS), 5)) for _ in "ab") for _ in range(40)]
    written = [text if n % 3 else f"{text[2:]}e" for n, text in enumerate(said)]
    for number, text in enumerate(said):
        np.savez(tmp_path / f"{number}.npz", **jobs.spoken(text, rng))
    rows = (f"{n}.npz\t{text.upper()}" for n, text in enumerate(written))
    (tmp_path / "labels.tsv").write_text("\n".join(["file\ttranscript", *rows]))
    case = (
        jobs.reader(character="\n".join(jobs.LETTERS)),
        [jobs.spoken(jobs.LETTERS * n, rng) for n in range(1, 17)],
    )
    result = run(case, eval_data=tmp_path, labels=tmp_path / "labels.tsv", effort="fast").result
    assert result.task.float_score == pytest.approx(jiwer.cer(written, said))
    assert (result.task.drop_percent, result.agreement.percent) == (0, 100)


def test_perplexity_needs_no_labels():
    rng = np.random.default_rng(0)
    weights = {"table": rng.normal(size=(50, 32)), "head": rng.normal(size=(32, 50)) / 4}
    model = jobs.model_of(
        "(int64[1, n] input_ids) => (float[1, n, 50] logits)",
        "h = Gather(table, input_ids)  logits = MatMul(h, head)",
        **weights,
    )
    feeds = [{"input_ids": rng.integers(0, 50, (1, 20))} for _ in range(40)]
    done = run((model, feeds[:20]), task="lm", eval_data=feeds[20:], effort="fast")
    ids = np.vstack([x["input_ids"] for x in feeds[20:]])
    logs = scipy.special.log_softmax(weights["table"] @ weights["head"], axis=1)
    assert done.result.task.float_score == pytest.approx(
        np.exp(-logs[ids[:, :-1], ids[:, 1:]].mean()), rel=1e-4
    )
    assert run((model, feeds), task="lm", max_drop=5).result.status == "ok"


@pytest.fixture
def embedder(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    rng = np.random.default_rng(0)
    table, dense = rng.normal(size=(60, 32)), rng.normal(size=(32, 32))
    model = jobs.model_of(
        "(int64[1, n] input_ids) => (float[1, n, 32] hidden)",
        "h = Gather(table, input_ids)  hidden = MatMul(h, dense)",
        table=table,
        dense=dense,
    )
    onnx.save(model, tmp_path / "m.onnx")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(60)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    ids = rng.integers(0, 60, (80, 6))
    vectors = (table @ dense)[ids].max(axis=1)
    texts = [" ".join(f"w{n}" for n in row) for row in ids]
    return tmp_path / "m.onnx", texts, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("form", ["{} 0 {} {}", "{}\t{}\t{}"])
def test_ndcg_is_trec_evals(embedder, tmp_path, form):
    (model, texts, vectors), rng = embedder, np.random.default_rng(1)
    scores = vectors[60:] @ vectors[:60].T
    grades = {
        f"q{q}": {f"d{d}": int(rng.integers(3)) for d in np.argsort(-row)[:30:4]}
        for q, row in enumerate(scores)
    }
    (tmp_path / "set").mkdir()
    for name, part in (("docs", texts[:60]), ("queries", texts[60:])):
        lines = (json.dumps({"_id": f"{name[0]}{n}", "text": text}) for n, text in enumerate(part))
        (tmp_path / f"set/{name}.jsonl").write_text("\n".join(lines))
    rows = (form.format(q, d, grade) for q, row in grades.items() for d, grade in row.items())
    (tmp_path / "set/qrels.txt").write_text("\n".join(rows))
    result = quantize_cli.quantize(
        model, tmp_path / "set/docs.jsonl", labels=tmp_path / "set", effort="fast"
    )
    ranking = {
        f"q{q}": {f"d{d}": x for d, x in enumerate(row)} for q, row in enumerate(scores.tolist())
    }
    each = pytrec_eval.RelevanceEvaluator(grades, {"ndcg_cut.10"}).evaluate(ranking).values()
    assert result.task.float_score == pytest.approx(np.mean([x["ndcg_cut_10"] for x in each]))
    assert result.agreement.task == "embed"


def test_spearman_on_pairs_is_scipys(embedder, tmp_path):
    model, texts, vectors = embedder
    cosines = (vectors[:40] * vectors[40:]).sum(axis=1)
    wanted = np.round(20 * cosines + np.random.default_rng(0).normal(size=40))
    rows = (f"{a},{b},{score}" for a, b, score in zip(texts[:40], texts[40:], wanted, strict=True))
    (tmp_path / "pairs.csv").write_text("\n".join(["sentence1,sentence2,score", *rows]))
    result = quantize_cli.compare(model, model, tmp_path / "pairs.csv")
    assert result.task.float_score == pytest.approx(
        scipy.stats.spearmanr(cosines, wanted).statistic
    )


def test_a_denoiser_is_scored_against_the_clean_recordings(tmp_path):
    rng = np.random.default_rng(0)
    forth, back = jobs.mixing(rng, 64)
    model = jobs.model_of(
        "(float[1, 64] frame, float[1, 8] state) => (float[1, 64] audio, float[1, 8] new_state)",
        "h = MatMul(frame, a)  audio = MatMul(h, b)  new_state = Identity(state)",
        a=forth,
        b=back,
    )
    for folder in ("clean", "noisy"):
        (tmp_path / folder).mkdir()
    for number in range(10):
        clean, hiss = rng.normal(0, 0.1, (2, 8000))
        soundfile.write(tmp_path / f"clean/{number}.flac", clean, 16000)
        soundfile.write(tmp_path / f"noisy/{number}.wav", clean + hiss / 10, 16000)
    result = run(
        (model, tmp_path / "noisy"),
        task="audio",
        labels=tmp_path / "clean",
        effort="fast",
        sample_rate=16000,
    ).result
    assert result.task.float_score == pytest.approx(20, abs=0.3)
    assert result.agreement.figures["SI-SDR (dB)"] > 30 and len(result.exhibits) == 4


def test_text_in_the_worst_samples_stays_text(tmp_path):
    (tmp_path / "letters.txt").write_text("\n".join("<b>&efg"))
    rng = np.random.default_rng(0)
    feeds = [jobs.spoken("abcd", rng) for _ in range(4)]
    page = render_html(
        [run((jobs.reader(), feeds), alphabet=tmp_path / "letters.txt", effort="fast").result]
    )
    assert "&lt;b&gt;&amp;" in page and "<b>&" not in page
