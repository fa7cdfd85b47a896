"""One sequence through a decoder: what each call is fed, and the cache between the calls."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.many_calls import Callee
from quantize_cli.graph.edit import attribute, name_of
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

_PAST = re.compile(r"^past(_key_values)?")
_FROM_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")
_PER_STEP = ("input_ids", "attention_mask", "decoder_attention_mask", "position_ids")
_KNOWN = (*_PER_STEP, *_FROM_ENCODER, "cache_position", "use_cache_branch", "num_logits_to_keep")


def is_cache(name: str) -> bool:
    return _PAST.match(name) is not None


def unknown_inputs(inputs: Collection[str], outputs: Collection[str]) -> list[str]:
    """Those that the loop cannot fill, given the outputs of all the decoders."""
    return [x for x in inputs if not (present_of(x) in outputs if is_cache(x) else x in _KNOWN)]


@dataclass(frozen=True)
class CacheSizes:
    """What onnxruntime-genai's exports leave open in the shapes of their caches."""

    head: int | None = None
    windows: Mapping[str, int] = field(default_factory=dict)
    """By input: a sliding window's cache is a buffer of this length from the start."""

    def applied(self, spec: TensorSpec) -> TensorSpec:
        shape = spec.shape or ()
        if not (is_cache(spec.name) and len(shape) == 4) or isinstance(shape[2], int):
            return spec
        size = shape[3] if isinstance(shape[3], int) else self.head or shape[3]
        return replace(spec, shape=(*shape[:2], self.windows.get(spec.name, shape[2]), size))


def cache_windows(model: ir.Model) -> dict[str, int]:
    nodes = (x for x in model.graph.all_nodes() if attribute(x, "sliding_window_cache"))
    return {
        name_of(past): attribute(node, "local_window_size")
        for node in nodes
        for past in node.inputs[3:5]
        if past is not None
    }


def present_of(past: str) -> str:
    return _PAST.sub("present", past)


@dataclass(frozen=True)
class Decoding:
    """A state that is never changed, so that two continuations can start from one."""

    first: Callee
    cached: Callee
    """The same file as `first`, unless the export has one for the steps after the prompt."""
    encoded: Feed
    sizes: CacheSizes
    tokens: tuple[int, ...] = ()
    cache: Feed = field(default_factory=dict)

    def after(self, tokens: Sequence[int]) -> tuple[Self, Array]:
        """The next state, and the logits as [tokens, vocabulary]: of the last, at least."""
        callee = self.cached if self.tokens else self.first
        every = (*self.tokens, *tokens)
        start = len(self.tokens) if self.cache else 0  # With no cache, each call starts over.
        places = np.arange(start, len(every))
        known = self.encoded | {
            "input_ids": np.array([every[start:]]),
            "attention_mask": np.ones((1, len(every))),
            "decoder_attention_mask": np.ones((1, len(every))),
            "position_ids": places[None],
            "cache_position": places,
            "use_cache_branch": np.array([bool(self.tokens)]),
            "num_logits_to_keep": np.array(len(places)),
        }
        feed = {
            spec.name: self._past(spec)
            if is_cache(spec.name)
            else known[spec.name].astype(spec.dtype, copy=False)
            for spec in callee.session.inputs
        }
        wanted = {present_of(x.name) for x in self.cached.session.inputs if is_cache(x.name)}
        # Cross-attention's cache is made once. A merged decoder gives stand-ins for it afterwards.
        names = [
            x for x in callee.outputs if x in wanted and not (self.tokens and ".encoder." in x)
        ]
        found = callee.run(feed, ["logits", *names])
        logits = found.pop("logits")
        rows = logits.reshape(-1, logits.shape[-1])[-len(tokens) :]
        return replace(self, tokens=every, cache=self.cache | found), rows

    def _past(self, spec: TensorSpec) -> Array:
        if self.tokens:
            return self.cache[present_of(spec.name)]
        dims = self.sizes.applied(spec).shape or ()
        shape = [dim if isinstance(dim, int) else int(axis == 0) for axis, dim in enumerate(dims)]
        return np.zeros(shape, spec.dtype)
