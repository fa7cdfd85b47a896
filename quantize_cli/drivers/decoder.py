"""One sequence through a decoder: what each call is fed, and the cache between the calls."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.many_calls import Callee
from quantize_cli.graph.edit import attribute, name_of
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

_PAST = re.compile(r"^past(_key_values)?")
_KNOWN = (
    *("attention_mask", "decoder_attention_mask", "position_ids"),
    *("cache_position", "use_cache_branch", "num_logits_to_keep"),
)


def is_cache(name: str) -> bool:
    return _PAST.match(name) is not None


def unknown_inputs(inputs: Collection[str], outputs: Collection[str]) -> list[str]:
    """Those that are neither a cache nor about positions, given the outputs of all the decoders."""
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


def decoder_feed(
    specs: Sequence[TensorSpec], given: Feed, sizes: CacheSizes, ids: Array, seen: int = 0
) -> Feed:
    """For rows of `ids` that follow so many others. A cache that is not `given` is empty."""
    rows, places = len(ids), np.arange(seen, seen + ids.shape[1])
    known = {
        "input_ids": ids,
        "attention_mask": np.ones((rows, seen + len(places))),
        "decoder_attention_mask": np.ones((rows, seen + len(places))),
        "position_ids": np.tile(places, (rows, 1)),
        "cache_position": places,
        "use_cache_branch": np.array([seen > 0]),
        "num_logits_to_keep": np.array(len(places)),
    } | given

    def zeros(spec: TensorSpec) -> Array:
        dims = sizes.applied(spec).shape or ()
        free = [rows, *[seen] * len(dims)]
        return np.zeros(
            [x if isinstance(x, int) else y for x, y in zip(dims, free, strict=False)], spec.dtype
        )

    return {
        x.name: known[x.name].astype(x.dtype, copy=False) if x.name in known else zeros(x)
        for x in specs
    }


@dataclass(frozen=True)
class Decoding:
    """A state that is never changed, so that two continuations can start from one."""

    first: Callee
    cached: Callee
    """The same file as `first`, unless the export has one for the steps after the prompt."""
    sizes: CacheSizes
    beside: Callable[[Array], Feed] = lambda _: {}
    """What else a call with these ids is fed, such as the encoder's states."""
    ids: Array = field(default_factory=lambda: np.zeros((1, 0), np.int64))
    cache: Feed = field(default_factory=dict)

    @property
    def length(self) -> int:
        return int(self.ids.shape[1])

    def after(self, tokens: Sequence[int]) -> tuple[Self, Array]:
        """The next state, and the logits as [tokens, vocabulary]: of the last, at least."""
        state, logits = self.after_rows(np.array([tokens]))
        return state, logits[0]

    def after_rows(self, ids: Array) -> tuple[Self, Array]:
        """The same for a batch."""
        callee = self.cached if self.length else self.first
        every = np.hstack([self.ids, ids]) if self.length else ids
        seen = self.length if self.cache else 0  # With no cache, each call starts over.
        given = self.beside(every[:, seen:]) | self.cache
        feed = decoder_feed(callee.session.inputs, given, self.sizes, every[:, seen:], seen)
        pasts = {present_of(x.name): x.name for x in self.cached.session.inputs if is_cache(x.name)}
        # Cross-attention's cache is made once. A merged decoder gives stand-ins for it afterwards.
        names = [x for x in callee.outputs if x in pasts and not (seen and ".encoder." in x)]
        found = callee.run(feed, ["logits", *names])
        logits = found.pop("logits")
        rows = logits.reshape(len(ids), -1, logits.shape[-1])[:, -ids.shape[1] :]
        cache = self.cache | {pasts[name]: values for name, values in found.items()}
        return replace(self, ids=every, cache=cache), rows
