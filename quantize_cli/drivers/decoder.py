"""One sequence through a decoder: what each call is fed, and the cache between the calls."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from quantize_cli.drivers.many_calls import Callee
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

_PAST = re.compile(r"^past(_key_values)?")
_FROM_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")
_PER_STEP = ("input_ids", "attention_mask", "decoder_attention_mask", "position_ids")
_KNOWN = (*_PER_STEP, *_FROM_ENCODER, "cache_position", "use_cache_branch", "num_logits_to_keep")


def is_cache(name: str) -> bool:
    return _PAST.match(name) is not None


def unknown_inputs(inputs: Collection[str], outputs: Collection[str]) -> list[str]:
    """Those that the loop cannot fill, given the outputs of all the decoders."""
    return [x for x in inputs if not (_present(x) in outputs if is_cache(x) else x in _KNOWN)]


def with_head_size(spec: TensorSpec, size: int | None) -> TensorSpec:
    """onnxruntime-genai leaves a cache's last axis open, and gives its size in a config."""
    shape = spec.shape or ()
    is_open = len(shape) == 4 and not any(isinstance(dim, int) for dim in shape[2:])
    if size and is_cache(spec.name) and is_open:
        return replace(spec, shape=(*shape[:3], size))
    return spec


def _present(past: str) -> str:
    return _PAST.sub("present", past)


@dataclass(frozen=True)
class Decoding:
    """A state that is never changed, so that two continuations can start from one."""

    first: Callee
    cached: Callee
    """The same file as `first`, unless the export has one for the steps after the prompt."""
    encoded: Feed
    head_size: int | None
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
        wanted = {_present(x.name) for x in self.cached.session.inputs if is_cache(x.name)}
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
            return self.cache[_present(spec.name)]
        dims = with_head_size(spec, self.head_size).shape or ()
        shape = [dim if isinstance(dim, int) else int(axis == 0) for axis, dim in enumerate(dims)]
        return np.zeros(shape, spec.dtype)
