"""Decoders for the web: their attention in plain operators, and each variant on WebGPU."""

import json

import numpy as np
import onnx
import pytest

import quantize_cli
from benchmarks import elsewhere
from quantize_cli.recipe.variants import VARIANTS
from tests.harness import sqnr_db
from tests.models import folders

IDS = np.random.default_rng(0).integers(10, folders.WORDS, (2, 70))
ROTARY = {"do_rotary": 1}
needs_webgpu = pytest.mark.skipif(
    not elsewhere.HAS_WEBGPU, reason="WebGPU is not installed. .ci/runtimes installs it."
)


def for_web(source, **options):
    folders.sentences(texts := source.with_name("texts.txt"), 24, 30)
    output = source.with_name("web")
    return quantize_cli.quantize(source, texts, output=output, target="web", threads=1, **options)


@pytest.mark.parametrize(
    "attention",
    [
        {},
        ROTARY,
        ROTARY | {"rotary_interleaved": 1, "local_window_size": 9, "softcap": 2.0, "scale": 0.3},
    ],
)
def test_a_fused_source_gets_plain_attention_that_takes_padding_on_the_left(attention, tmp_path):
    source = folders.genai(tmp_path / "lm", attention=attention)
    result = for_web(source, weights="float16")
    file = tmp_path / "web/onnx/model.onnx"
    assert not [x for x in onnx.load(file).graph.node if "Attention" in x.op_type]
    assert not [x for x in result.warnings if "WebGPU" in x]
    turns = [IDS[:, :20].copy(), IDS[:, 20:21], IDS[:, 21:26]]
    turns[0][1, :7] = 0
    alone = [
        folders.prompt_logits(source / "model.onnx", x)[0] for x in (IDS[0, :26], IDS[1, 7:26])
    ]
    order = [
        alone[0][:20],
        alone[1][:13],
        alone[0][20:21],
        alone[1][13:14],
        alone[0][21:],
        alone[1][14:],
    ]
    assert sqnr_db(np.concatenate(order), folders.turn_logits(file, turns)) > 45
    config = json.loads((tmp_path / "web/genai_config.json").read_text())
    assert config["search"]["past_present_share_buffer"] is False


def test_attention_that_has_to_stay_fused_is_warned_of(tmp_path):
    result = for_web(folders.genai(tmp_path / "lm", window=64), effort="fast")
    assert any("wrong on some WebGPU adapters" in x for x in result.warnings)


def calls(source):
    """A long prompt, a padded batch and a step, each with the float logits at its real tokens."""
    loaded, padded = folders.session(source / "model.onnx"), np.ones_like(IDS)
    pasts = [x.name for x in loaded.get_inputs() if x.name.startswith("past")]

    def feed(ids, mask, cache=()):
        empty = np.zeros((len(ids), folders.KV_HEADS, 0, folders.SIZE), np.float32)
        places = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        known = {"input_ids": ids, "attention_mask": mask, "position_ids": places} | dict(cache)
        return {x.name: known.get(x.name, empty) for x in loaded.get_inputs()}

    whole = folders.prompt_logits(source / "model.onnx", IDS[0])[0]
    presents = [x.replace("past_key_values", "present") for x in pasts]
    cache = zip(pasts, loaded.run(presents, feed(IDS[:1, :64], padded[:1, :64])), strict=True)
    yield feed(IDS[:1], padded[:1]), whole
    yield feed(IDS[:1, 64:], padded[:1], cache), whole[64:]
    padded = padded * (np.arange(70) >= [[0], [30]])
    yield feed(IDS, padded), folders.prompt_logits(source / "model.onnx", IDS[1, 30:])[0]


@needs_webgpu
@pytest.mark.parametrize("layout", [folders.causal, lambda x: folders.genai(x, attention=ROTARY)])
def test_each_variant_of_a_decoder_is_as_good_on_webgpu_as_was_printed(layout, tmp_path):
    source = folders.with_configs(
        layout(tmp_path / "lm"), config={"architectures": ["LlamaForCausalLM"]}
    )
    feeds, exact = zip(*calls(source), strict=True)
    for result in for_web(source, variants=list(VARIANTS), min_agreement=1):
        file = tmp_path / "web" / result.parts[0].file
        here = folders.session(file)
        names, kind = [x.name for x in here.get_outputs()], folders.cache_type(here)
        for feed, wanted, outputs in zip(feeds, exact, elsewhere.webgpu(file, feeds), strict=True):
            found = dict(zip(names, outputs, strict=True))
            typed = {n: x.astype(kind) if n.startswith("past") else x for n, x in feed.items()}
            both = found["logits"], *here.run(["logits"], typed)
            on_gpu, on_cpu = (sqnr_db(wanted, x[-1, -len(wanted) :]) for x in both)
            # These tokens are not those of the printed figure, so that one allows more.
            assert on_gpu > min(max(on_cpu - 1.5, result.outputs[0].low_db - 3), 35), result.variant
            assert (found["present.0.key"].dtype == np.float16) == ("16" in result.variant)
    section = json.loads((tmp_path / "web/config.json").read_text())["transformers.js_config"]
    assert section["kv_cache_dtype"] == {"q4f16": "float16", "fp16": "float16"}


@needs_webgpu
def test_each_variant_of_an_encoder_is_too(tmp_path):
    source = folders.sentence_encoder(tmp_path / "minilm")
    exact = folders.session(source / "onnx/model.onnx").run(None, {"input_ids": IDS})[0]
    for result in for_web(source, variants=list(VARIANTS), pad_to="none"):
        ((found,),) = elsewhere.webgpu(
            tmp_path / "web" / result.parts[0].file, [{"input_ids": IDS}]
        )
        assert sqnr_db(exact, found) > result.outputs[0].pooled_sqnr_db - 2, result.variant
