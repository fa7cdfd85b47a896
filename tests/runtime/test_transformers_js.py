"""Folders for the web, in the releases of transformers.js that `.ci/runtimes` installs."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import quantize_cli
from quantize_cli.recipe.variants import place_of
from tests.harness import sqnr_db
from tests.models import folders

ROOT = Path(__file__).parents[2]
HOMES = [ROOT / f".venv/runtimes/transformers-{release}" for release in ("3.8", "4")]
VARIANTS = "q8,q4,q4f16,fp16"
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": folders.WIDTH,
    "num_attention_heads": folders.HEADS,
    "num_key_value_heads": folders.KV_HEADS,
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16", "fp16": "float16"}},
}

pytestmark = pytest.mark.skipif(
    not all((home / "node_modules").is_dir() for home in HOMES),
    reason="transformers.js is not installed. .ci/runtimes installs it.",
)


def written(source, config, **options):
    """The loader has no tokenizer of whole words, so these become pieces."""
    folders.with_configs(source, config=config, tokenizer_config={"pad_token": "w0"})
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    tokenizer["model"] |= {"type": "WordPiece"} | pieces
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    folders.sentences(texts := source.with_name("texts.txt"))
    quantize_cli.quantize(source, texts, output=source.with_name("out"), effort="fast", **options)
    return source.with_name("out")


def answers(task, folder, dtypes, given):
    for home in HOMES:
        script = shutil.copy(ROOT / "benchmarks/folders/loaders.mjs", home / f"{task}{dtypes}.mjs")
        command = ["node", script, task, folder, dtypes, json.dumps(given)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-2000:]
        found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
        assert len(found) == len(dtypes.split(","))
        yield from found


@pytest.mark.parametrize(
    ("options", "dtypes"), [({"target": "web"}, "default"), ({"variants": VARIANTS}, VARIANTS)]
)
def test_a_chat_pipeline_answers(options, dtypes, tmp_path):
    source = folders.causal(tmp_path / "lm")
    (source / "chat_template.jinja").write_text(folders.TEMPLATE)
    folder = written(source, LLAMA, **options)
    chat = [{"role": "user", "content": "w20 w30 w40"}]
    files = [place_of(Path("model.onnx"), x if x in VARIANTS else None) for x in dtypes.split(",")]
    found = answers("text-generation", folder, dtypes, chat)
    for file, (answer,) in zip(files * len(HOMES), found, strict=True):
        logits = folders.prompt_logits(folder / file, [7, 20, 30, 40, 8])[0, -1]
        first, *more = answer["generated_text"][-1]["content"].split()
        assert more and logits[int(first[1:])] > logits.max() - 0.05 * logits.std()


def test_each_variant_of_an_encoder_gives_its_vector(tmp_path):
    source = folders.sentence_encoder(tmp_path / "minilm")
    folder = written(source, {"model_type": "bert"}, target="web", variants=VARIANTS, pad_to="none")
    feed = {"input_ids": np.array([[20, 30, 40]])}
    exact = folders.session(source / "onnx/model.onnx").run(None, feed)[0].mean(axis=1)
    for vector in answers("feature-extraction", folder, f"default,{VARIANTS}", ["w20 w30 w40"]):
        assert sqnr_db(exact / np.linalg.norm(exact), vector) > 12
