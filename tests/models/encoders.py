"""Tiny folders of text encoders and of two towers, with the configs that their exports have."""

import json

import numpy as np
from PIL import Image

from tests.models.folders import FLOAT, INT, WIDTH, WORDS, Graph, with_configs

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[Q] ", "[D] ", ".", "find", ":"]
PAD, _, CLS, SEP, MASK, QUERY, DOCUMENT = range(7)
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SIDE = 16


def with_tokenizer(folder, **configs):
    words = [*SPECIAL, *(f"w{n}" for n in range(len(SPECIAL), WORDS))]
    model = {"type": "WordPiece", "vocab": {word: n for n, word in enumerate(words)}}
    model |= {
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 99,
    }
    frame = {"type": "BertProcessing", "sep": ["[SEP]", SEP], "cls": ["[CLS]", CLS]}
    tokenizer = json.loads((with_configs(folder) / "tokenizer.json").read_text())
    return with_configs(
        folder, tokenizer=tokenizer | {"model": model, "post_processor": frame}, **configs
    )


def text(ids):
    return " ".join(f"w{n}" for n in ids)


def words(rng, least=6, most=12):
    return rng.integers(len(SPECIAL), WORDS, rng.integers(least, most + 1)).tolist()


def feed(*texts):
    ids = np.array([[CLS, *(n for part in texts for n in (*part, SEP))]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _tokens(g):
    """Each token's vector, which depends on all the others that are not masked."""
    ids, mask = (g.input(name, INT, "batch", "tokens") for name in ("input_ids", "attention_mask"))
    x, seen = g.embed(ids), g.op("Unsqueeze", g.op("Cast", mask, to=FLOAT), [2])
    mean = g.op("Div", *(g.op("ReduceSum", y, [1]) for y in (g.op("Mul", x, seen), seen)))
    return g.feed_forward(g.op("Add", x, mean), "encoder"), seen


def _done(g, folder, outputs, architecture, labels=(), **configs):
    for name, (y, *shape) in outputs.items():
        g.output(g.op("Identity", y, out=name), *shape)
    g.save(folder / "onnx/model.onnx")
    config = {"architectures": [architecture], "pad_token_id": PAD, **configs.pop("config", {})}
    config |= {"id2label": dict(enumerate(labels))} if labels else {}
    return with_tokenizer(folder, config=config, **configs)


def classifier(folder, labels=("LABEL_0",), **config):
    x, seen = _tokens(g := Graph())
    pooled = g.op("ReduceSum", g.op("Mul", x, seen), [1], keepdims=0)
    hidden = g.op("Tanh", g.op("Mul", g.dense(pooled, "pooler"), 0.1))
    logits = g.op("Mul", g.dense(hidden, "head", columns=len(labels)), 8.0), "batch", len(labels)
    return _done(
        g, folder, {"logits": logits}, "BertForSequenceClassification", labels, config=config
    )


def tagger(folder):
    x, _ = _tokens(g := Graph())
    scores = g.op("Add", g.op("Mul", g.dense(x, "head", columns=5), 4.0), [5.0, 0, 0, 0, 0])
    outputs = {"logits": (scores, "batch", "tokens", 5)}
    return _done(g, folder, outputs, "BertForTokenClassification", TAGS)


def reader(folder):
    x, _ = _tokens(g := Graph())
    both = g.op("Mul", g.dense(x, "head", columns=2), 4.0)
    ends = {"start_logits": 0, "end_logits": 1}
    outputs = {
        name: (g.op("Gather", both, n, axis=2), "batch", "tokens") for name, n in ends.items()
    }
    return _done(g, folder, outputs, "BertForQuestionAnswering")


def embedder(folder, modules, **settings):
    """`modules` maps each one's folder, such as 2_Dense, to its config and its weights."""
    from safetensors.numpy import save_file

    x, _ = _tokens(g := Graph())
    listed = [{"path": x, "type": f"models.{x[2:] or 'Transformer'}"} for x in ("", *modules)]
    configs = {"modules": listed, "config_sentence_transformers": settings}
    configs |= {f"{name}/config": config for name, (config, _) in modules.items()}
    outputs = {"last_hidden_state": (x, "batch", "tokens", WIDTH)}
    _done(g, folder, outputs, "BertModel", **configs)
    for name, (_, weights) in modules.items():
        if weights:
            save_file(weights, folder / name / "model.safetensors")
    return folder


def towers(folder, files=1):
    graphs = [Graph()] * 2 if files == 1 else [Graph(), Graph()]
    g = graphs[0]
    pixels = g.op("Flatten", g.input("pixel_values", FLOAT, "pictures", 3, SIDE, SIDE))
    y = g.feed_forward(g.dense(pixels, "patch", 3 * SIDE * SIDE), "vision")
    g.output(g.op("Identity", y, out="image_embeds"), "pictures", WIDTH)
    x, seen = _tokens(g := graphs[1])
    y = g.dense(g.op("ReduceSum", g.op("Mul", x, seen), [1], keepdims=0), "projection")
    g.output(g.op("Identity", y, out="text_embeds"), "batch", WIDTH)
    for graph, stem in zip(
        graphs, ["model"] if files == 1 else ["vision_model", "text_model"], strict=False
    ):
        graph.save(folder / f"onnx/{stem}.onnx")
    pictures = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": SIDE, "width": SIDE},
    }
    config = {"architectures": ["CLIPModel"], "model_type": "clip"}
    return with_tokenizer(folder, config=config, preprocessor_config=pictures)


def photographs(folder, count):
    """As the model gets them."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)
    folder.mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"{number}.png")
    return (pixels / 127.5 - 1).transpose(0, 3, 1, 2).astype(np.float32)
