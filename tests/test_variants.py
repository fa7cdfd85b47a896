import json
from pathlib import Path

import onnx
import pytest

import quantize_cli
from quantize_cli import InputError
from quantize_cli.graph import protos
from quantize_cli.stages import calibrate
from tests.harness import outputs_of, run, sqnr_db
from tests.models import folders
from tests.models.networks import language_model
from tests.report.schema import validate

NAMES = {"q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16", "fp16": "_fp16"}


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders.sentences(tmp_path / "texts.txt")
    return "texts.txt"


def test_one_calibration_gives_each_variant_as_its_own_run_would(tmp_path, monkeypatch):
    (model, samples), passes, collect = language_model(tied=False), [], calibrate.collect
    monkeypatch.setattr(calibrate, "collect", lambda *given: passes.append(1) or collect(*given))
    options = {"min_sqnr": 5, "threads": 1, "form": "ort"}
    results = quantize_cli.quantize(
        model, samples, output=tmp_path / "m.onnx", variants="fp16,q4f16,q4,q8", **options
    )
    assert len(passes) == 1
    assert {x.variant: Path(x.output).name for x in results} == {
        name: f"m{suffix}.onnx" for name, suffix in NAMES.items()
    }
    exact = outputs_of(model, samples)
    for result, own in zip(results[:2], ({}, {"weights": "int4"}), strict=True):
        alone = run((model, samples), **options, **own)
        found = sqnr_db(exact, outputs_of(onnx.load(result.output), samples))
        assert found == pytest.approx(alone.sqnr_db(), abs=0.3)


@pytest.mark.parametrize("layout", [folders.sentence_encoder, folders.encoder_decoder])
def test_a_folder_gets_the_layout_of_transformers_js(layout, texts, cli):
    stems = [file.stem for file in layout(Path("source")).rglob("*.onnx")]
    flags = "--variants", ",".join(NAMES), "--effort", "fast", "--samples", 12
    done = cli("source", "--data", texts, *flags, "--report", "r.html", "--report", "r.json")
    assert done.returncode == 0, done.stderr
    assert {file.name for file in Path("source.variants/onnx").iterdir()} == {
        f"{stem}{suffix}.onnx" for stem in stems for suffix in NAMES.values()
    }
    assert Path("source.variants/tokenizer.json").is_file()
    header, *lines = done.stdout.splitlines()[-5:]
    assert {"Size", "Speed-up", "Agreement"} <= set(header.split())
    assert [line.split()[2] for line in lines] == list(NAMES)
    assert "Agreement against times smaller" in Path("r.html").read_text()
    validate(json.loads(Path("r.json").read_text()))
    again = cli("source", "--data", texts, *flags, "--skip-existing", "--json")
    assert {result["status"] for result in json.loads(again.stdout)["results"]} == {"skipped"}


def test_a_variant_that_misses_a_gate_is_not_written_and_the_others_are(project, cli):
    flags = "--variants", "q8,fp16", "--max-size", "15KB", "--json"
    done = cli("model.onnx", "--data", "samples.npy", *flags)
    found = {result["variant"]: result["status"] for result in json.loads(done.stdout)["results"]}
    assert (done.returncode, found) == (1, {"q8": "ok", "fp16": "gate_missed"})
    assert [file.name for file in project.glob("model_*")] == ["model_quantized.onnx"]


def test_a_published_file_of_the_same_name_is_not_replaced(project):
    (project / "model_q4.onnx").write_bytes(b"theirs")
    with pytest.raises(InputError, match=r"model_q4\.onnx: is a file that quantize did not write"):
        quantize_cli.quantize("model.onnx", "samples.npy", variants=["q8", "q4"])
    assert [file.read_bytes() for file in project.glob("model_*")] == [b"theirs"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["q9"], "expected one of q8, q4, q4f16, fp16"),
        (["q8", "--weights", "int4"], "leave out --weights"),
        (["q8,fp16", "--target", "qnn"], "does not run on qnn"),
    ],
)
def test_variants_that_cannot_be_made(flags, message, project, cli):
    done = cli("model.onnx", "--data", "samples.npy", "--variants", *flags)
    assert (done.returncode, list(project.glob("model_*"))) == (2, [])
    assert message in " ".join(done.stderr.split())


def test_after_a_missed_gate_the_variants_side_by_side_are_of_one_float_model(project, tiny_proto):
    job = {"data": "samples.npy", "variants": "q8,fp16", "effort": "fast"}
    quantize_cli.quantize("model.onnx", **job)
    quantize_cli.quantize("model.onnx", max_size="15KB", **job)
    assert len(list(project.glob("model_*"))) == 2
    tiny_proto.doc_string = "Trained again."
    onnx.save(tiny_proto, "model.onnx")
    written, _ = quantize_cli.quantize("model.onnx", max_size="15KB", **job)
    assert [file.name for file in project.glob("model_*")] == ["model_quantized.onnx"]
    assert "out of date: model_fp16.onnx" in written.notes[-1]


def test_each_branch_has_its_own_zero_points_as_onnxruntime_1_21_needs(texts):
    source = folders.encoder_decoder(Path("t5"))
    quantize_cli.quantize(source, texts, variants="q4", effort="fast", samples=4)
    _, *branches = protos.graphs(onnx.load("t5.variants/onnx/decoder_model_merged_q4.onnx"))
    for branch in branches:
        zeros = {x for node in branch.node if node.op_type == "MatMulNBits" for x in node.input[3:]}
        assert zeros and zeros <= {tensor.name for tensor in branch.initializer}


def test_another_tools_variant_of_another_name_is_left_alone(project):
    theirs = (project / "model.onnx").read_bytes()
    (project / "model_fp16.onnx").write_bytes(theirs)
    (result,) = quantize_cli.quantize("model.onnx", "samples.npy", variants="q8", effort="fast")
    assert (result.status, (project / "model_fp16.onnx").read_bytes()) == ("ok", theirs)
