"""Vision-language folders, against a loop that is not the product's."""

import json

import numpy as np
import pytest
import scipy.special
from PIL import Image

import quantize_cli
from quantize_cli import InputError
from quantize_cli.api.jobs import job_for
from tests.models import folders
from tests.models.folders import FEATURES, PICTURE, SIDE, WIDTH


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(20, SIDE, SIDE, 3))
    ):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return folder


def answer(folder, feed, script=None):
    """The logits of 48 tokens at most, each from a call that starts over."""
    decoder, table, vision = map(folders.session, sorted(folder.rglob("*.onnx")))
    (features,) = vision.run(None, {n: x for n, x in feed.items() if n != "input_ids"})
    prompt = [y for x in feed["input_ids"][0] for y in [x] * (FEATURES if x == PICTURE else 1)]
    rows, written = [], []
    while len(written) < 48 and folders.END not in written:
        ids = np.array([prompt + written])
        given = {"input_ids": ids, "image_features": np.zeros((0, WIDTH), np.float32)}
        (vectors,) = table.run(None, {x.name: given[x.name] for x in table.get_inputs()})
        vectors[0, np.flatnonzero(np.equal(prompt, PICTURE))] = features.reshape(-1, WIDTH)
        known = {"inputs_embeds": vectors, "attention_mask": np.ones_like(ids)}
        known["position_ids"] = np.arange(ids.size)[None]
        empty = np.zeros((1, folders.KV_HEADS, 0, folders.SIZE), np.float32)
        (logits,) = decoder.run(
            ["logits"], {x.name: known.get(x.name, empty) for x in decoder.get_inputs()}
        )
        rows.append(scipy.special.log_softmax(logits[0, -1]))
        written.append(script[len(written)] if script else int(rows[-1].argmax()))
    return np.array(rows), written


@pytest.mark.parametrize(("for_genai", "weights"), [(False, "int8"), (True, "int4")])
def test_it_is_judged_on_its_answers_about_pictures(for_genai, weights, photos, tmp_path):
    source = folders.vision_language(tmp_path / "vlm", for_genai)
    result = quantize_cli.quantize(source, photos, weights=weights, threads=1)
    assert (result.status, result.agreement.task, result.task) == ("ok", "lm", None)
    assert result.size.ratio > 3
    assert ("rotation" in result.refinements) == (weights == "int4")
    each = []
    for feed in job_for(source, photos, None, {}).samples.check:
        before, script = answer(source, feed)
        after, _ = answer(tmp_path / f"vlm.{weights}", feed, script)
        each += list((np.exp(before) * (before - after)).sum(axis=1))
    assert result.agreement.count == len(each)
    assert result.agreement.figures["KL divergence"] == pytest.approx(np.mean(each), rel=0.2)


def asked(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "w30"}]}]}


@pytest.mark.parametrize(
    "record",
    [
        asked({"type": "image", "image": "0.png"}, {"type": "image", "path": "1.png"}),
        asked(*({"type": "image_url", "image_url": {"url": f"{n}.png"}} for n in (0, 1))),
        asked({"type": "image"}, {"type": "image"}) | {"images": ["0.png", "1.png"]},
        {
            "Image": ["0.png", "1.png"],
            "conversations": [
                {"from": "human", "value": "<image><image>\nw30"},
                {"from": "gpt", "value": "w40"},
            ],
        },
    ],
)
def test_each_way_to_name_a_chats_pictures_gives_the_same_feed(record, photos, tmp_path):
    (photos / "chats.jsonl").write_text(json.dumps(record))
    job = job_for(folders.vision_language(tmp_path / "vlm"), photos, None, {})
    (feed,) = job.samples.check
    assert feed["input_ids"].tolist() == [[7, PICTURE, PICTURE, 30, 8]]
    second = np.asarray(Image.open(photos / "1.png")).transpose(2, 0, 1) / 127.5 - 1
    np.testing.assert_allclose(feed["pixel_values"][0, 1], second, atol=1e-6)
    assert feed["pixel_attention_mask"].shape == (1, 2, SIDE, SIDE)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asked(), "line 1: names no picture file"),
        (asked({"type": "image", "url": "https://example.invalid/a.png"}), "Nothing is downloaded"),
        (asked({"type": "image", "path": "gone.png"}), "line 1: there is no picture .*gone.png"),
    ],
)
def test_a_chat_without_its_picture_is_refused(record, message, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match=message):
        quantize_cli.quantize(folders.vision_language(tmp_path / "vlm"), chats)
