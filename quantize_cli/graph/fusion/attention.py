"""Cached self-attention as onnxruntime's fused operators, which do not repeat or transpose a cache.

The export's own mask and angles are fed to them, so that padding, sliding windows and any scaling
of the positions mean what they did. MultiHeadAttention takes every call, and is the faster on one
token; query heads that share a key head go in as so many more tokens. GroupQueryAttention is the
faster on a long prompt, but refuses a batch that adds several tokens to a cache.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.attention import attentions_in
from quantize_cli.graph.edit import Builder, name_of, remove_unused
from quantize_cli.graph.fusion.matching import (
    AddedMask,
    CachedAttention,
    Heads,
    before_split,
    cached_attention,
)
from quantize_cli.graph.rewrite import operand

_MASKED = np.float32(-1e30)  # Finite, so that a padded token's row gives no NaN.
_HEAD_STEP = 8  # The kernel takes head sizes that are multiples of this.


def with_fused_attention(model: ir.Model, branches: bool) -> tuple[ir.Model, int]:
    """A copy, and the number of layers fused in it. With `branches`, an If picks each operator."""
    if not any(map(cached_attention, attentions_in(model.graph))):
        return model, 0
    fused = model.clone()
    found = [cached_attention(x) for x in attentions_in(fused.graph)]
    fuser = _Fuser(fused, branches)
    count = sum(fuser.fuse(attention) for attention in found if attention)
    remove_unused(fused)
    fused.graph.sort()
    return fused, count


class _Fuser(Builder):
    """Adds nodes at the end of the graph, which is sorted afterwards. Layers share many."""

    def __init__(self, model: ir.Model, branches: bool) -> None:
        super().__init__(model)
        self._main, self._branches = model.graph, branches
        self._sizes: dict[str, tuple[ir.Value, ir.Value]] = {}
        self._bias = functools.cache(self._new_bias)
        self._grouped_bias = functools.cache(self._new_grouped_bias)
        self._lengths = functools.cache(self._new_lengths)
        self._is_prompt = functools.cache(self._new_is_prompt)
        self._table = functools.cache(self._new_table)
        self._cache_shape = functools.cache(self._new_cache_shape)
        self._places = functools.cache(self._new_places)

    def fuse(self, found: CachedAttention) -> bool:
        pasts = [operand(cache, 0) for cache in found.caches]
        heads, kv_heads, size = _dim(found.queries.value, 1), _dim(pasts[0], 1), _dim(pasts[0], 3)
        is_float = pasts[0].dtype == ir.DataType.FLOAT
        if (
            not (heads and kv_heads and size and is_float)
            or size % _HEAD_STEP
            or size != _dim(pasts[1], 3)
        ):
            return False
        queries = self._merged(found.queries.value)
        # The first layer of each file gives the sizes, which are the same in all its others.
        file = name_of(pasts[0]).rpartition("/")[0]
        if file not in self._sizes:
            rows = self._slice(self.op("Shape", queries), 0, 2)
            past = self._slice(self.op("Shape", pasts[0]), 2, 3)
            self._sizes[file] = rows, self.op("Add", past, self._slice(rows, 1, 2))
        rows, total = self._sizes[file]
        group, queries = heads // kv_heads, self._rotated(queries, found.queries, rows, size)
        keys = self._rotated(self._merged(found.keys.value), found.keys, rows, size)
        values, bias = self._merged(found.values), self._bias(found.mask, total)
        grouped_bias, lengths = (
            self._grouped_bias(bias, rows, total, group),
            self._lengths(rows, total),
        )
        # transformers.js may give an empty cache a batch of 0, which the export's Concat takes.
        pasts = [self.op("Reshape", past, self._cache_shape(rows)) for past in pasts]

        def fused(op_type: str, *inputs: ir.Value | None, **counts: int) -> Sequence[ir.Value]:
            node = self.node(op_type, *inputs, outputs=3, scale=found.scale, **counts)
            return self.make_contrib(node).outputs

        def any_call() -> Sequence[ir.Value]:
            tokens = self._regrouped(queries, kv_heads, group, size, as_tokens=True)
            inputs = tokens, keys, values, None, None, grouped_bias, *pasts
            result, *presents = fused("MultiHeadAttention", *inputs, num_heads=kv_heads)
            return self._regrouped(result, kv_heads, group, size, as_tokens=False), *presents

        def prompt() -> Sequence[ir.Value]:
            inputs = queries, keys, values, *pasts, *lengths, None, None, None, bias
            return fused("GroupQueryAttention", *inputs, num_heads=heads, kv_num_heads=kv_heads)

        if self._branches:
            bodies = {"then_branch": self._body(prompt), "else_branch": self._body(any_call)}
            news = self.node("If", self._is_prompt(rows, total), outputs=3, **bodies).outputs
        else:
            news = any_call()
        olds = found.result, *(cache.outputs[0] for cache in found.caches)
        for old, new in zip(olds, news, strict=True):
            self.replace(old, new)
        return True

    def _body(self, build: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        self.at_end(body := ir.Graph([], [], nodes=[], name=self.fresh("attention")))
        for value in build():
            value.type = ir.TensorType(ir.DataType.FLOAT)
            body.outputs.append(value)
        self.at_end(self._main)
        return body

    def _regrouped(
        self, x: ir.Value, kv_heads: int, group: int, size: int, as_tokens: bool
    ) -> ir.Value:
        """Between [batch, tokens, heads x size] and [batch, tokens x group, key heads x size]."""
        if group == 1:
            return x
        inner = (kv_heads, group) if as_tokens else (group, kv_heads)
        split = self.op("Reshape", x, np.array([0, -1, *inner, size]))
        width = kv_heads * size * (1 if as_tokens else group)
        swapped = self.op("Transpose", split, perm=[0, 1, 3, 2, 4])
        return self.op("Reshape", swapped, np.array([0, -1, width]))

    def _merged(self, heads: ir.Value) -> ir.Value:
        if (whole := before_split(heads)) is not None:
            return whole
        swapped = self.op("Transpose", heads, perm=[0, 2, 1, 3])
        return self.op("Reshape", swapped, np.array([0, 0, -1]))

    def _rotated(self, merged: ir.Value, heads: Heads, rows: ir.Value, size: int) -> ir.Value:
        """The operator looks angles up by position. Its table here has one row for each token."""
        if heads.angles is None:
            return merged
        tables = (self._table(angles, rows, size) for angles in heads.angles)
        node = self.node("RotaryEmbedding", merged, self._places(rows), *tables)
        return self.make_contrib(node).outputs[0]

    def _new_table(self, angles: ir.Value, rows: ir.Value, size: int) -> ir.Value:
        half = self.op("Squeeze", self._slice(angles, 0, size // 2, axis=3), np.array([1]))
        every = self.op("Expand", half, self.op("Concat", rows, np.array([1]), axis=0))
        return self.op("Reshape", every, np.array([-1, size // 2]))

    def _new_cache_shape(self, rows: ir.Value) -> ir.Value:
        return self.op("Concat", self._slice(rows, 0, 1), np.array([0, 0, 0]), axis=0)

    def _new_places(self, rows: ir.Value) -> ir.Value:
        count = self.op("ReduceProd", rows, keepdims=0)
        return self.op("Reshape", self.op("Range", np.int64(0), count, np.int64(1)), rows)

    def _new_lengths(self, rows: ir.Value, total: ir.Value) -> tuple[ir.Value, ir.Value]:
        narrow = self.op("Cast", total, to=ir.DataType.INT32.value)
        last = self.op("Expand", self.op("Sub", narrow, np.int32(1)), self._slice(rows, 0, 1))
        return last, self.op("Squeeze", narrow)

    def _new_is_prompt(self, rows: ir.Value, total: ir.Value) -> ir.Value:
        """Several tokens, for a single chat or for an empty cache."""
        batch, tokens, one = self._slice(rows, 0, 1), self._slice(rows, 1, 2), np.array([1])
        is_taken = self.op("Or", self.op("Equal", batch, one), self.op("Equal", tokens, total))
        return self.op("And", self.op("Greater", tokens, one), is_taken)

    def _new_bias(self, mask: AddedMask, total: ir.Value) -> ir.Value:
        cut = self.op("Slice", mask.value, np.array([0]), total, np.array([-1]))
        if mask.is_boolean:
            return self.op("Where", cut, np.float32(0), _MASKED)
        return self.op("Max", cut, _MASKED)

    def _new_grouped_bias(
        self, bias: ir.Value, rows: ir.Value, total: ir.Value, group: int
    ) -> ir.Value:
        """With each token's row once for each head of a group."""
        shape = self.op("Concat", self._slice(rows, 1, 2), np.array([group]), total, axis=0)
        repeated = self.op("Expand", self.op("Unsqueeze", bias, np.array([3])), shape)
        return self.op("Reshape", repeated, self.op("Concat", np.array([0, 0, -1]), total, axis=0))

    def _slice(self, x: ir.Value, start: int, end: int, axis: int = 0) -> ir.Value:
        return self.op("Slice", x, *(np.array([number]) for number in (start, end, axis)))


def _dim(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape is not None and len(value.shape) == 4 else None
    return size if isinstance(size, int) else None
