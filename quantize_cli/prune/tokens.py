"""Token pruning: checks that a model suits it, chooses the layers and the score, and rewrites."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.graph.edit import Builder, input_specs, name_of
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.prune.attention import (
    Attention,
    find_attention,
    is_causal_operator,
    unflatten_softmax,
)
from quantize_cli.prune.cuts import Pruned
from quantize_cli.prune.probe import Probe, probe_model
from quantize_cli.prune.selection import Policy
from quantize_cli.prune.shorten import shorten
from quantize_cli.prune.stream import Stream, follow_tokens, refuse
from quantize_cli.recipe.options import PruneOptions
from quantize_cli.runtime.session import Machine

_FINEST_SHARE = 10**6
_CAUSAL = "its attention is causal, as in a decoder, where later tokens need every earlier one"
_FIRST_AT_RISK = (
    "The output reads the first token, and --no-prune-keep-first lets another take its place."
)


def prune_tokens(
    model: ir.Model,
    options: PruneOptions,
    feed: Feed,
    machine: Machine,
    tokens: Mapping[int, float],
) -> Pruned:
    """A model that keeps these shares of its tokens after the attention of these layers."""
    probe = _probe_encoder(model, feed, machine)
    result = model.clone()
    unflatten_softmax(result, probe)
    layers = self_attention(result.graph, probe)
    numbers = layer_numbers(list(tokens), len(layers))
    tokens = {x: tokens[x] for x in numbers}
    shares = [Fraction(max(1, round(x * _FINEST_SHARE)), _FINEST_SHARE) for x in tokens.values()]
    chosen = [layers[number - 1] for number in numbers]
    stream = _token_stream(result.graph, chosen, probe)
    score: str = options.prune_score
    if score == "auto":
        score = "first-token" if stream.has("first") else "received"
    policy = Policy(
        shares, score, options.prune_keep_first, options.prune_keep_order, options.prune_merge
    )
    length = _fixed_length(model, chosen[0], probe)
    if stream.has("rest"):
        _check_some_remain(length, shares)
    decisions = tuple(map(name_of, shorten(result, chosen, stream, probe, policy, length)))
    headless = stream.has("first") and not options.prune_keep_first
    warnings = (_FIRST_AT_RISK,) if headless else ()
    return Pruned(result, tokens, policy.merge, score, decisions, warnings)


def default_layers(count: int, parts: int = 4) -> tuple[int, ...]:
    """The layer after each part of the depth; not the last, where little is left to save."""
    return tuple(sorted({count * part // parts + 1 for part in range(1, parts)} - {count})) or (1,)


def layer_numbers(asked: Sequence[int], count: int) -> tuple[int, ...]:
    if not asked or not all(1 <= number <= count for number in asked):
        raise InputError(
            f"--prune-layers {','.join(map(str, asked))}: the model has {count} attention "
            f"layers. Choose from 1 to {count}."
        )
    return tuple(sorted(set(asked)))


def _probe_encoder(model: ir.Model, feed: Feed, machine: Machine) -> Probe:
    """Probe the model, and refuse it if its first layer's attention never looks ahead."""
    if any(map(is_causal_operator, model.graph)):
        refuse(_CAUSAL)
    tapped = model.clone()
    layers = find_attention(tapped.graph)
    if not layers:
        refuse("no attention was recognised (MatMul, Softmax, MatMul, or an Attention operator)")
    builder = Builder(tapped)
    weights = builder.op("Identity", layers[0].expose_weights(builder.fresh("attention")))
    tapped.graph.outputs.append(weights)
    probe = probe_model(tapped, feed, machine)
    if any(_is_causal(run[name_of(weights)]) for run in probe.outputs):
        refuse(_CAUSAL)
    return probe


def _is_causal(weights: Array) -> bool:
    """Later tokens are attended to, so they are not padding, but never by earlier ones."""
    if weights.ndim < 2 or weights.shape[-1] != weights.shape[-2]:
        return False
    seen = (weights > 0).reshape(-1, *weights.shape[-2:]).any(axis=0)
    return bool(np.count_nonzero(np.diagonal(seen)) > 1 and not np.triu(seen, 1).any())


def self_attention(graph: ir.Graph, probe: Probe) -> list[Attention]:
    layers = [layer for layer in find_attention(graph) if _is_self_attention(layer, probe)]
    if not layers:
        refuse("its attention is not recognised: no weights are [batch, heads, tokens, tokens]")
    return layers


def _is_self_attention(layer: Attention, probe: Probe) -> bool:
    """As many queries as values, in whole samples: no pooling, cross or windowed attention."""
    fused = layer.product.op_type == "Attention"
    context = probe.dims(layer.context) or ()
    values = probe.dims(operand(layer.product, 2 if fused else 1)) or ()
    if len(context) != len(values) or len(context) not in ((3, 4) if fused else (4,)):
        return False
    return context[0] == probe.batch and context[-2] == values[-2] and max(values[-2]) > 1


def _token_stream(graph: ir.Graph, layers: Sequence[Attention], probe: Probe) -> Stream:
    start = layers[0].context
    stream = follow_tokens(graph, start, len(probe.dims(start) or ()) - 2, probe)
    for layer in layers[1:]:
        kinds = {link.kind for link in stream.links.get(layer.product, ())}
        if kinds != {"apart", "product"}:
            raise InputError(
                "cannot prune tokens: the chosen layers do not all work on one sequence. "
                "Name layers of one encoder with --prune-layers, or leave out --prune-tokens."
            )
    return stream


def _fixed_length(model: ir.Model, layer: Attention, probe: Probe) -> int | None:
    """The number of tokens, if no input can change it."""
    sizes = set((probe.dims(layer.context) or ())[-2])
    fixed = all(
        spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape[1:])
        for spec in input_specs(model)
    )
    return sizes.pop() if fixed and len(sizes) == 1 else None


def _check_some_remain(length: int | None, shares: Sequence[Fraction]) -> None:
    if length is None:
        return
    for share in shares:
        length = math.ceil(length * share)
    if length < 2:
        raise InputError(
            f"--prune-tokens {float(min(shares)):g} leaves only the first token, and the output "
            "averages the others. Keep a larger share."
        )
