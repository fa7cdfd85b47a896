"""A small encoder in ONNX and in numpy, the exported models, and feeds for both."""

import functools
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from quantize_cli.graph.edit import input_specs
from quantize_cli.graph.prepare import prepare
from quantize_cli.prune.attention import find_attention
from quantize_cli.prune.tokens import default_layers, prune_tokens
from quantize_cli.recipe.options import PruneOptions
from quantize_cli.runtime.session import Machine, Session
from quantize_cli.stages.load import load_model

MACHINE = Machine()
EXPORTS = Path(__file__).parent / "exports"
AVERAGERS = ("meanbert-script-sdpa-17", "dinov2-script-eager-17")
DECODER = "gpt2-script-sdpa-17"
CLASSIFIERS = tuple(sorted({p.stem for p in EXPORTS.glob("*.onnx")} - {*AVERAGERS, DECODER}))

DEPTH, HEADS, WIDTH = 3, 2, 8
_rng = np.random.default_rng(0)
WEIGHTS = {
    f"w{part}{layer}": _rng.normal(0, 0.3, (WIDTH, WIDTH)).astype(np.float32)
    for layer in range(DEPTH)
    for part in "qkvof"
}

# Each way of masking: what is computed once, and how a layer applies it to its `scores`.
MASKS = {
    "none": ("", "Identity(scores#)"),
    "added": ("hide = Sub(one, keys) bias = Mul(hide, low)", "Add(scores#, bias)"),
    "subtracted": ("hide = Sub(keys, one) bias = Mul(hide, low)", "Sub(scores#, bias)"),
    "square": (
        "hide = Sub(one, keys) row = Mul(hide, low) column = Transpose<perm=[0,1,3,2]>(keys) "
        "corners = Add(row, column) bias = Sub(corners, column)",
        "Add(bias, scores#)",
    ),
    "shown": ("show = Cast<to=9>(keys)", "Where(show, scores#, low)"),
    "hidden": ("hide = Less(keys, one)", "Where(hide, low, scores#)"),
}
HEAD = {
    "first": "y = Gather<axis=1>(x3, zero)",
    "slice": "s = Slice(x3, i0, i1, i1) y = Squeeze(s, i1)",
    "mean": "m = Unsqueeze(mask, i2) masked = Mul(x3, m) total = ReduceSum<keepdims=0>(masked, i1) "
    "count = ReduceSum(mask, i1) y = Div(total, count)",
    "attended": "level = ReduceSum(x3, i2) m = Unsqueeze(mask, i2) off = Sub(one, m) "
    "far = Mul(off, low) logit = Add(level, far) share = Softmax<axis=1>(logit) "
    "part = Mul(x3, share) y = ReduceSum<keepdims=0>(part, i1)",
}
_LAYER = """
    shape# = Shape<end=2>(x#) split# = Concat<axis=0>(shape#, heads) whole# = Shape(x#)
    q# = MatMul(x#, wq#) qs# = Reshape(q#, split#) qt# = Transpose<perm=[0,2,1,3]>(qs#)
    k# = MatMul(x#, wk#) ks# = Reshape(k#, split#) kt# = Transpose<perm=[0,2,3,1]>(ks#)
    v# = MatMul(x#, wv#) vs# = Reshape(v#, split#) vt# = Transpose<perm=[0,2,1,3]>(vs#)
    scores# = MatMul(qt#, kt#) masked# = APPLY p# = Softmax(masked#) c# = MatMul(p#, vt#)
    ct# = Transpose<perm=[0,2,1,3]>(c#) cs# = Reshape(ct#, whole#) o# = MatMul(cs#, wo#)
    r# = Add(x#, o#) f# = MatMul(r#, wf#) g# = Tanh(f#) NEXT = Add(r#, g#)
"""


@functools.cache
def encoder(mask="added", head="first", *, size="b,t", outputs="float[?,?] y", edit=("", "")):
    """`head` is a key of HEAD or ONNX text; `edit` replaces a piece of the model's text."""
    setup, apply = MASKS[mask]
    layers = "".join(
        _LAYER.replace("APPLY", apply).replace("NEXT", f"x{i + 1}").replace("#", str(i))
        for i in range(DEPTH)
    )
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        encoder (float[{size},{WIDTH}] x0, float[{size}] mask) => ({outputs})
        <float one = {{1}}, float low = {{-10000}}, int64 zero = {{0}}, int64[1] i0 = {{0}},
         int64[1] i1 = {{1}}, int64[1] i2 = {{2}}, int64[2] i12 = {{1, 2}},
         int64[2] heads = {{{HEADS}, {WIDTH // HEADS}}}>
        {{ keys = Unsqueeze(mask, i12) {setup} {layers} {HEAD.get(head, head)} }}"""
    assert edit[0] in text
    proto = onnx.parser.parse_model(text.replace(*edit))
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in WEIGHTS.items())
    return prepare(ir.from_proto(proto))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def choose(weights, share, score, keep_first, keep_order, distances=None):
    """The tokens to keep of one unpadded sample, from its [heads, queries, keys] attention."""
    scores = weights[:, 0].sum(0) if score == "first-token" else weights.sum((0, 1))
    if distances is not None:
        better = [np.flatnonzero(scores > own) for own in scores]
        better = [x[x >= keep_first] for x in better]
        scores *= [row[x].min(initial=1e15) ** 2 for row, x in zip(distances, better, strict=True)]
    if keep_first:
        scores[0] = np.inf
    kept = np.argsort(-scores, kind="stable")[: math.ceil(Fraction(str(share)) * len(scores))]
    return np.sort(kept) if keep_order else kept


def merge(x, counts, context, distances, kept, spare_first):
    """Each kept token becomes the mean of itself and the dropped ones that are nearest to it."""
    hosts = [token for token in kept if token != 0 or not spare_first] or kept
    groups = {token: [token] for token in kept}
    for token in sorted(set(range(len(x))) - set(kept)):
        groups[hosts[np.argmin(distances[token, hosts])]].append(token)

    def means(values):
        return np.array([np.average(values[g], axis=0, weights=counts[g]) for g in groups.values()])

    def lengths(values):
        return np.linalg.norm(values, axis=1, keepdims=True)

    states = means(x) / lengths(means(x)) * means(lengths(x))
    return states, np.array([counts[group].sum() for group in groups.values()]), means(context)


def reference(x, head, layers, share, score, keep_first, keep_order, merges):
    """The pruned encoder on one unpadded sample of [tokens, width]."""
    counts = np.ones(len(x))
    for i in range(DEPTH):
        q, k, v = (
            (x @ WEIGHTS[f"w{part}{i}"]).reshape(len(x), HEADS, -1).swapaxes(0, 1) for part in "qkv"
        )
        weights = softmax(q @ k.swapaxes(1, 2) + np.log(counts))
        context = (weights @ v).swapaxes(0, 1).reshape(x.shape)
        if i + 1 in layers:
            distances = np.square(k[:, :, None] - k[:, None]).sum((0, 3)) if merges else None
            kept = choose(weights, share, score, keep_first, keep_order, distances)
            if merges:
                x, counts, context = merge(x, counts, context, distances, kept, keep_first)
            else:
                x, counts, context = x[kept], counts[kept], context[kept]
        x = x + context @ WEIGHTS[f"wo{i}"]
        x = x + np.tanh(x @ WEIGHTS[f"wf{i}"])
    pooled = {
        "mean": np.average(x, axis=0, weights=counts),
        "attended": softmax(x.sum(1) + np.log(counts)) @ x,
    }
    return pooled.get(head, x[0])


@functools.cache
def exported(name):
    return prepare(load_model(EXPORTS / f"{name}.onnx").model)


def feed_for(model, lengths=(11, 7, 2)):
    """Random samples of these lengths, padded on the right; a fixed batch repeats them."""
    rng, feed = np.random.default_rng(1), {}
    for spec in input_specs(model):
        free = (len(lengths), max(lengths))
        shape = [d if isinstance(d, int) else free[i] for i, d in enumerate(spec.shape)]
        if "mask" in spec.name:
            values = np.arange(shape[1]) < np.resize(lengths, shape[0])[:, None]
        else:
            values = (
                rng.normal(size=shape) if spec.dtype.kind == "f" else rng.integers(2, 32, shape)
            )
        feed[spec.name] = values.astype(spec.dtype)
    return feed


def prune(model, share=0.6, lengths=(9,), layers=None, **options):
    options = PruneOptions(**{f"prune_{name}": value for name, value in options.items()})
    layers = default_layers(len(find_attention(model.graph))) if layers is None else layers
    feed = feed_for(model, lengths)
    return prune_tokens(model, options, feed, MACHINE, dict.fromkeys(layers, share))


def run(model, feed):
    return next(iter(Session(model, MACHINE).run(feed).values()))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def assert_well_formed(model):
    """Sorted, uniquely named, and with no declared shape that inference contradicts."""
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    names = [node.name for node in model.graph]
    assert len(set(names)) == len(names)


def weighted_rows(model, feed):
    """For each weighted MatMul, by name: how many tokens it is given."""
    tapped = model.clone()
    weighted = [n for n in tapped.graph if n.op_type == "MatMul" and n.inputs[1].is_initializer()]
    tapped.graph.outputs.extend(node.outputs[0] for node in weighted)
    values = Session(tapped, MACHINE, "none").run(feed)
    return {node.name: values[node.outputs[0].name].shape[-2] for node in weighted}
