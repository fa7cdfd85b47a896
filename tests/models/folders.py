"""Tiny exported folders of each layout, and a generation loop that is not the product's."""

import itertools
import json
import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEADS, KV_HEADS, SIZE, WORDS, MELS = 128, 4, 2, 32, 512, 80
START, END = 1, 2
FLOAT, INT = TensorProto.FLOAT, TensorProto.INT64
TEMPLATE = (
    "{% for m in messages %}{{ 'w7' if m.role == 'user' else 'w8' }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}w8{% endif %}"
)
SIDE, FEATURES, PICTURE = 16, 4, 9
PICTURE_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text or 'w9' }} {% endfor %}"
)


class Graph:
    """A weight's values follow from its name, so that two files or branches can share it."""

    def __init__(self, outer=None):
        self.nodes, self.inputs, self.outputs = [], [], []
        self.weights = outer.weights if outer else {}
        self.names = outer.names if outer else (f"v{n}" for n in itertools.count())

    def input(self, name, kind, *shape):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name, *shape):
        self.outputs.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def op(self, op_type, *inputs, out=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(next(self.names), x) for x in inputs]
        outs = out if isinstance(out, list) else [out or next(self.names)]
        self.nodes.append(helper.make_node(op_type, names, outs, next(self.names), **attributes))
        return outs[0]

    def constant(self, name, values):
        values = np.asarray(values)
        self.weights[name] = values.astype(np.float32) if values.dtype.kind == "f" else values
        return name

    def weight(self, name, *shape, gain=1.0):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return self.constant(name, rng.normal(0, gain * shape[0] ** -0.5, shape))

    def dense(self, x, name, rows=WIDTH, columns=WIDTH):
        return self.op("MatMul", x, self.weight(name, rows, columns))

    def norm(self, x):
        """With a few loud channels, which give smoothing something to do."""
        power = self.op("ReduceMean", self.op("Pow", x, 2.0), axes=[-1])
        unit = self.op("Div", x, self.op("Sqrt", self.op("Add", power, 1e-5)))
        return self.op("Mul", unit, np.where(np.arange(WIDTH) % 50, 0.5, 6.0))

    def heads(self, x, count):
        split = self.op("Reshape", x, [0, 0, count, SIZE])
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def attend(self, q, k, v, mask):
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.op("Mul", scores, 0.1)
        weights = self.op("Softmax", self.op("Add", scores, mask) if mask else scores, axis=-1)
        mixed = self.op("Transpose", self.op("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.op("Reshape", mixed, [0, 0, WIDTH])

    def feed_forward(self, x, name):
        h = self.norm(x)
        gate = self.dense(h, f"{name}.gate")
        gated = self.op(
            "Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), self.dense(h, f"{name}.up")
        )
        return self.op("Add", x, self.dense(gated, f"{name}.down"))

    def embed(self, ids):
        return self.op("Gather", self.weight("table", WORDS, WIDTH, gain=4), ids)

    def logits(self, x, out):
        self.op("MatMul", self.norm(x), self.op("Transpose", "table"), out=out)
        self.output(out, "batch", "tokens", WORDS)

    def length(self, x, axis):
        return self.op("Gather", self.op("Shape", x), np.int64(axis))

    def causal_mask(self, past, ids):
        total = self.op("Add", past, self.length(ids, 1))
        own = self.op("Unsqueeze", self.op("Range", past, total, np.int64(1)), [0, 1, 3])
        return self.op("LessOrEqual", self.op("Range", np.int64(0), total, np.int64(1)), own)

    def proto(self, name, with_weights=True):
        weights = [numpy_helper.from_array(x, n) for n, x in self.weights.items() if with_weights]
        return helper.make_graph(self.nodes, name, self.inputs, self.outputs, weights)

    def save(self, path, data=None, opset=17):
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self.proto(path.stem), opset_imports=opsets, ir_version=8)
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path, save_as_external_data=bool(data), location=data)


def causal(
    folder,
    file="model.onnx",
    layers=2,
    second_half_first=False,
    adapter=False,
    embeds=False,
    positions=0,
):
    """As Optimum exports a Llama: plain attention, rotary positions and a tied head."""
    g = Graph()
    first = ("inputs_embeds", FLOAT) if embeds else ("input_ids", INT)
    ids = g.input(*first, "batch", "input_ids_length", *[WIDTH] * embeds)
    real, places = (
        g.input(n, INT, "batch", n + "_length") for n in ("attention_mask", "position_ids")
    )
    seen = g.causal_mask(g.length("past_key_values.0.key", 2), ids)
    seen = g.op("And", seen, g.op("Unsqueeze", g.op("Equal", real, np.int64(1)), [1, 2]))
    angles = g.op("Unsqueeze", g.op("Cast", places, to=FLOAT), [1, 3])
    angles = g.op("Mul", angles, np.tile(0.7 ** np.arange(SIZE // 2), 2))
    cos, sin = g.op("Cos", angles), g.op("Sin", angles)

    def rotated(x):
        first, second = (g.op("Slice", x, [n], [n + SIZE // 2], [3]) for n in (0, SIZE // 2))
        turned = g.op("Concat", g.op("Neg", first if second_half_first else second), first, axis=-1)
        return g.op("Add", g.op("Mul", x, cos), g.op("Mul", turned, sin))

    g.weight("table", WORDS, WIDTH, gain=4)
    x = ids if embeds else g.embed(ids)
    if positions:  # Each later position is louder in a channel of its own.
        table = (
            np.eye(WIDTH)[np.arange(positions) * WIDTH // positions]
            * np.arange(positions)[:, None]
            / 50
        )
        x = g.op("Add", x, g.op("Gather", table, places))
    for n in range(layers):
        h, cached = g.norm(x), []
        for part in ("key", "value"):
            new = g.heads(g.dense(h, f"{n}.{part}", columns=KV_HEADS * SIZE), KV_HEADS)
            past = g.input(f"past_key_values.{n}.{part}", FLOAT, "batch", KV_HEADS, "past", SIZE)
            both = g.op(
                "Concat",
                past,
                rotated(new) if part == "key" else new,
                axis=-2,
                out=f"present.{n}.{part}",
            )
            g.output(both, "batch", KV_HEADS, "total", SIZE)
            twice = g.op("Expand", g.op("Unsqueeze", both, [2]), [1, 1, HEADS // KV_HEADS, 1, 1])
            cached.append(g.op("Reshape", twice, [0, HEADS, -1, SIZE]))
        q = rotated(g.heads(g.dense(h, f"{n}.query"), HEADS))
        mixed = g.attend(q, *cached, g.op("Where", seen, 0.0, -3e38))
        x = g.op("Add", x, g.dense(mixed, f"{n}.out"))
        if adapter:
            for part, shape in ("A", [WIDTH, "rank"]), ("B", ["rank", WIDTH]):
                name = g.input(f"{n}.lora_{part}", FLOAT, *shape)
                g.constant(name, np.zeros([0 if size == "rank" else size for size in shape]))
                h = g.op("MatMul", h, name)
            x = g.op("Add", x, h)
        x = g.feed_forward(x, n)
    g.logits(x, "logits")
    g.save(folder / file)
    return with_configs(folder, config={"architectures": ["LlamaForCausalLM"], "eos_token_id": END})


def genai(folder, window=None, attention=()):
    """Fused operators, external data, and a cache whose head size only the config gives."""
    g, own = Graph(), {"domain": "com.microsoft"}
    ids, real = (g.input(n, INT, "batch", n + "_length") for n in ("input_ids", "attention_mask"))
    last = g.op("Cast", g.op("Sub", g.op("ReduceSum", real, [1], keepdims=0), np.int64(1)), to=6)
    total, x = g.op("Cast", g.length(real, 1), to=6), g.embed(ids)
    gain = np.where(np.arange(WIDTH) % 50, 0.5, 6.0)
    packed = g.dense(
        g.op("SimplifiedLayerNormalization", x, gain), "qkv", columns=(HEADS + 2 * KV_HEADS) * SIZE
    )
    shape = "batch", KV_HEADS, "past", "kv_cache_dim"
    pasts = [g.input(f"past_key_values.0.{part}", FLOAT, *shape) for part in ("key", "value")]
    angles = np.outer(range(300), 0.7 ** np.arange(SIZE // 2))
    outs = ["mixed", "present.0.key", "present.0.value"]
    g.op(
        "GroupQueryAttention",
        packed,
        "",
        "",
        *pasts,
        last,
        total,
        *[np.cos(angles), np.sin(angles)] * ("do_rotary" in attention),
        out=outs,
        **dict(attention),
        num_heads=HEADS,
        kv_num_heads=KV_HEADS,
        **own,
        **({"local_window_size": window, "sliding_window_cache": 1} if window else {}),
    )
    outs_of_norm = ["normed", "", "", "summed"]
    g.op(
        "SkipSimplifiedLayerNormalization",
        x,
        g.dense("mixed", "out"),
        gain,
        out=outs_of_norm,
        **own,
    )
    g.logits(
        g.op("Add", "summed", g.dense(g.op("Relu", g.dense("normed", "up")), "down")), "logits"
    )
    for name in outs[1:]:
        g.output(name, "batch", KV_HEADS, "total", "kv_cache_dim")
    g.save(folder / "model.onnx", data="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": SIZE}
    return with_configs(folder, genai_config={"model": {"decoder": decoder, "eos_token_id": [END]}})


def vision_language(folder, for_genai=False):
    """In the layout of transformers.js, or of genai, whose table also puts the features in."""
    names = ["onnx/vision_encoder", "onnx/embed_tokens", "onnx/decoder_model_merged"]
    names = [f"{x}/model" for x in ("vision", "embedding", "decoder")] if for_genai else names
    g = Graph()
    pixels = g.input("pixel_values", FLOAT, "batch", "pictures", 3, SIDE, SIDE)
    shown = g.input("pixel_attention_mask", TensorProto.BOOL, "batch", "pictures", SIDE, SIDE)
    pixels = g.op("Mul", pixels, g.op("Unsqueeze", g.op("Cast", shown, to=FLOAT), [2]))
    patches = g.dense(g.op("Reshape", pixels, [-1, FEATURES, 192]), "patches", rows=192)
    g.output(
        g.op("Identity", g.feed_forward(patches, "vision"), out="image_features"),
        "all",
        FEATURES,
        WIDTH,
    )
    g.save(folder / f"{names[0]}.onnx")
    g = Graph()
    x = g.embed(ids := g.input("input_ids", INT, "batch", "tokens"))
    if for_genai:
        features = g.input("image_features", FLOAT, "features", WIDTH)
        places = g.op("Transpose", g.op("NonZero", g.op("Equal", ids, np.int64(PICTURE))))
        x = g.op(
            "ScatterND", x, g.op("Slice", places, [0], g.op("Shape", features, end=1)), features
        )
    g.output(g.op("Identity", x, out="inputs_embeds"), "batch", "tokens", WIDTH)
    g.save(folder / f"{names[1]}.onnx")
    causal(folder, f"{names[2]}.onnx", embeds=True)
    (folder / "chat_template.jinja").write_text(PICTURE_TEMPLATE)
    sections = {x.partition("/")[0]: {"filename": f"{x}.onnx"} for x in names}
    return with_configs(
        folder,
        config={"image_token_id": PICTURE, "text_config": {"eos_token_id": END}},
        preprocessor_config={"image_processor_type": "SiglipImageProcessor", "size": SIDE},
        **({"genai_config": {"model": sections}} if for_genai else {}),
    )


def with_bytes_as_tokens(folder):
    """A tokenizer that spells any text, and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = ["<pad>", "<start>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def in_type(file, kind):
    """With every float of the model in 16 bits."""
    model = onnx.load(file)
    for tensor in (x for x in model.graph.initializer if x.data_type == FLOAT):
        values = numpy_helper.to_array(tensor).clip(-6e4, 6e4)
        tensor.CopyFrom(
            numpy_helper.from_array(
                values.astype(helper.tensor_dtype_to_np_dtype(kind)), tensor.name
            )
        )
    for port in (x.type.tensor_type for x in (*model.graph.input, *model.graph.output)):
        port.elem_type = kind if port.elem_type == FLOAT else port.elem_type
    for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "to"):
        attribute.i = kind if attribute.i == FLOAT else attribute.i
    onnx.save(model, file)


def _decoder(g, cached, prefix=""):
    """The body of one branch, or of one file."""
    x = g.embed("input_ids")
    h, past = g.norm(x), g.length("past_key_values.0.decoder.key", 2) if cached else np.int64(0)
    own, cross = [], []
    for part in ("key", "value"):
        new, name = g.heads(g.dense(h, f"self.{part}"), HEADS), f"{prefix}present.0.decoder.{part}"
        earlier = [f"past_key_values.0.decoder.{part}"] if cached else []
        own.append(g.op("Concat", *earlier, new, axis=2, out=name))
        name = f"{prefix}present.0.encoder.{part}"
        if cached:
            cross.append(f"past_key_values.0.encoder.{part}")
        else:
            made = g.heads(g.dense("encoder_hidden_states", f"cross.{part}"), HEADS)
            cross.append(g.op("Identity", made, out=name))
    mask = g.op("Where", g.causal_mask(past, "input_ids"), 0.0, -3e38)
    x = g.op(
        "Add",
        x,
        g.dense(g.attend(g.heads(g.dense(h, "self.query"), HEADS), *own, mask), "self.out"),
    )
    q = g.heads(g.dense(g.norm(x), "cross.query"), HEADS)
    x = g.op("Add", x, g.dense(g.attend(q, *cross, None), "cross.out"))
    g.logits(g.feed_forward(x, "decoder"), f"{prefix}logits")
    if cached and prefix:
        stand_in = np.zeros((0, HEADS, 1, SIZE))
        cross = [
            g.op("Identity", stand_in, out=f"{prefix}present.0.encoder.{p}")
            for p in ("key", "value")
        ]
    for name in (*own, *(cross if prefix or not cached else ())):
        g.output(name, None, HEADS, None, SIZE)


def _decoder_inputs(g, states, pasts):
    g.input("input_ids", INT, "batch", "tokens")
    if states:
        g.input("encoder_hidden_states", FLOAT, "batch", "frames", WIDTH)
    for side, part in itertools.product(("decoder", "encoder"), ("key", "value")) if pasts else ():
        g.input(f"past_key_values.0.{side}.{part}", FLOAT, "batch", HEADS, side, SIZE)


def encoder_decoder(folder, decoders="merged", speech=False, place=""):
    """`decoders` is "merged", "with past" or "no cache"."""
    g = Graph()
    if speech:
        sound = g.input("input_features", FLOAT, "batch", MELS, 100)
        x = g.op("Conv", sound, g.weight("stem", WIDTH, MELS, 3), strides=[4])
        x = g.op("Transpose", x, perm=[0, 2, 1])
    else:
        x = g.embed(g.input("input_ids", INT, "batch", "tokens"))
        real = g.op("Cast", g.input("attention_mask", INT, "batch", "tokens"), to=FLOAT)
        x = g.op("Mul", x, g.op("Unsqueeze", real, [2]))
    g.op("Identity", g.norm(g.feed_forward(x, "encoder")), out="last_hidden_state")
    g.output("last_hidden_state", "batch", "frames", WIDTH)
    g.save(folder / place / "encoder_model.onnx", opset=16)
    if decoders == "merged":
        g = Graph()
        _decoder_inputs(g, states=True, pasts=True)
        branches = {"then_branch": Graph(g), "else_branch": Graph(g)}
        for name, branch in branches.items():
            _decoder(branch, name == "then_branch", prefix=f"{name}/")
        outs = [x.name.removeprefix("then_branch/") for x in branches["then_branch"].outputs]
        bodies = {name: branch.proto(name, False) for name, branch in branches.items()}
        g.op("If", g.input("use_cache_branch", TensorProto.BOOL, 1), out=outs, **bodies)
        g.output("logits", "batch", "tokens", WORDS)
        for name in outs[1:]:
            g.output(name, None, HEADS, None, SIZE)
        g.save(folder / place / "decoder_model_merged.onnx")
    files = {
        "with past": ["decoder_model", "decoder_with_past_model"],
        "no cache": ["decoder_model"],
    }
    for cached, stem in enumerate(files.get(decoders, ())):
        g = Graph()
        _decoder_inputs(g, states=not cached, pasts=cached)
        _decoder(g, cached)
        g.save(folder / place / f"{stem}.onnx")
    listening = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": MELS,
        "chunk_length": 1,
    }
    return with_configs(
        folder,
        config={"is_encoder_decoder": True, "max_position_embeddings": 13},
        generation_config={"decoder_start_token_id": START, "eos_token_id": END},
        **({"preprocessor_config": listening} if speech else {}),
    )


def sentence_encoder(folder):
    g = Graph()
    x = g.feed_forward(g.embed(g.input("input_ids", INT, "batch", "tokens")), "encoder")
    g.output(g.op("Identity", x, out="last_hidden_state"), "batch", "tokens", WIDTH)
    g.save(folder / "onnx/model.onnx")
    return with_configs(
        folder, **{"1_Pooling/config": {"pooling_mode_mean_tokens": True}, "modules": []}
    )


def reranker(folder):
    """Its score rests on the second text, whose tokens are marked by two strong features."""
    g = Graph()
    ids, kinds = (g.input(n, INT, "batch", "tokens") for n in ("input_ids", "token_type_ids"))
    marks = np.zeros((2, WIDTH))
    marks[1, :2] = 6, -6
    x = g.op("Add", g.embed(ids), g.op("Gather", marks, kinds))
    x = g.op("ReduceMean", g.dense(g.op("Relu", g.dense(x, "up")), "down"), axes=[1], keepdims=0)
    g.output(g.op("Identity", g.dense(x, "score", columns=8), out="logits"), "batch", 8)
    g.save(folder / "onnx/model.onnx")
    return with_configs(folder)


def two_steps(folder):
    for stem in ("first", "second"):
        g = Graph()
        y = g.dense(
            g.op("Relu", g.dense(g.input("x", FLOAT, "rows", WIDTH), f"{stem}.a")), f"{stem}.b"
        )
        g.output(g.op("Identity", y, out="y"), "rows", WIDTH)
        g.save(folder / f"{stem}.onnx")
    return folder


def with_configs(folder, **configs):
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(WORDS)}, "unk_token": "w0"}
    parts = ("truncation", "padding", "normalizer", "post_processor", "decoder")
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    tokenizer |= {"added_tokens": [], **dict.fromkeys(parts)}
    for name, content in {"tokenizer": tokenizer, **configs}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def sentences(path, count=40, words=12, seed=0):
    rows = np.random.default_rng(seed).integers(10, WORDS, (count, words))
    path.write_text("\n".join(" ".join(f"w{n}" for n in row) for row in rows))
    return rows


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(path, options)


def cache_type(loaded):
    return np.float16 if any("float16" in x.type for x in loaded.get_inputs()) else np.float32


def prompt_logits(path, ids, mask=None):
    """Of a causal model, in one call with an empty cache."""
    loaded, ids = session(path), np.atleast_2d(ids)
    mask = np.ones_like(ids) if mask is None else mask
    known = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clip(0)}
    empty = np.zeros((len(ids), KV_HEADS, 0, SIZE), cache_type(loaded))
    return loaded.run(["logits"], {x.name: known.get(x.name, empty) for x in loaded.get_inputs()})[
        0
    ]


def turn_logits(path, turns, more=()):
    """Of a causal model at each real token. Each turn is a batch of ids, in which 0 is padding."""
    loaded, mask, found = session(path), np.zeros((len(turns[0]), 0), int), []
    names = [x.name for x in loaded.get_inputs() if x.name.startswith("past")]
    cache = dict.fromkeys(names, np.zeros((len(mask), KV_HEADS, 0, SIZE), cache_type(loaded)))
    for ids in turns:
        mask = np.hstack([mask, ids > 0])
        places = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        known = {"input_ids": ids, "attention_mask": mask, "position_ids": places}
        feed = {x.name: known[x.name] for x in loaded.get_inputs() if x.name in known}
        wanted = ["logits", *(name.replace("past_key_values", "present") for name in names)]
        logits, *presents = loaded.run(wanted, feed | cache | dict(more))
        cache = dict(zip(names, presents, strict=True))
        found.append(logits[ids > 0])
    return np.concatenate(found)


def translations(folder, rows, most=12):
    """Greedy. Each step starts over, unless later steps have a file of their own."""
    encoder = session(folder / "encoder_model.onnx")
    first = session(min(folder.glob("decoder_model*.onnx")))
    later = next(map(session, folder.glob("decoder_with_past_model.onnx")), None)
    for row in rows:
        (states,) = encoder.run(
            None, {"input_ids": row[None], "attention_mask": np.ones_like(row)[None]}
        )
        tokens, empty = [START], np.zeros((1, HEADS, 0, SIZE), np.float32)
        cache = {}
        while len(tokens) <= most and tokens[-1] != END:
            decoder = later if cache else first
            known = cache | {
                "input_ids": np.array([tokens[-1:] if cache else tokens]),
                "encoder_hidden_states": states,
                "use_cache_branch": np.array([False]),
            }
            feed = {x.name: known.get(x.name, empty) for x in decoder.get_inputs()}
            names = (x.name.replace("present", "past_key_values") for x in decoder.get_outputs())
            found = dict(zip(names, decoder.run(None, feed), strict=True))
            tokens.append(int(found.pop("logits")[0, -1].argmax()))
            cache |= found if later else {}
        yield " ".join(f"w{n}" for n in tokens[1:])
