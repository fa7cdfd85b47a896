"""onnxruntime's fused attention as plain operators, for browsers.

From 32 tokens on, its WebGPU kernel gives wrong answers on some adapters. GroupQueryAttention also
takes padding to come last, where transformers.js puts it first. Here the mask itself decides.
"""

import functools

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, attribute, input_at, name_of, reached, remove_unused
from quantize_cli.graph.rewrite import operand

FUSED = ("GroupQueryAttention", "MultiHeadAttention")
_MASKED = np.float32(-1e30)  # Finite, so that a padded token's row gives no NaN.


def with_plain_attention(source: ir.Model) -> tuple[ir.Model, int]:
    """A copy, and the number of layers that were changed in it."""
    model = source.clone()
    speller = _Speller(model)
    nodes = [x for x in model.graph.all_nodes() if x.op_type in FUSED]
    count = sum(
        speller.grouped(x) if x.op_type == FUSED[0] else speller.multi_head(x) for x in nodes
    )
    remove_unused(model)
    return model, count


class _Speller(Builder):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._sizes: dict[tuple[ir.Value, object], tuple[ir.Value, ir.Value]] = {}
        self._places = functools.cache(self._new_places)
        self._bias = functools.cache(self._new_bias)

    def multi_head(self, node: ir.Node) -> bool:
        given = {index for index, value in enumerate(node.inputs) if value is not None}
        is_split = any(len(operand(node, n).shape or "BTC") != 3 for n in given & {0, 1, 2})
        if (
            not {0, 1, 2} <= given <= {0, 1, 2, 5, 6, 7}
            or is_split
            or attribute(node, "unidirectional")
        ):
            return False
        self.before(node)
        queries, keys, values = (
            self._heads(operand(node, n), attribute(node, "num_heads")) for n in range(3)
        )
        keys, values = self._cached(node, 6, keys, values)
        mixed = self._attend(
            node, queries, self.op("Transpose", keys, perm=[0, 1, 3, 2]), values, input_at(node, 5)
        )
        self._finish(node, self.op("Transpose", mixed, perm=[0, 2, 1, 3]))
        return True

    def grouped(self, node: ir.Node) -> bool:
        lengths = filter(None, [operand(node, 5).producer()])
        sources = (x for y in reached(lengths, ir.Node.predecessors) for x in y.inputs)
        masks = [x for x in sources if x and name_of(x).endswith("attention_mask")]
        is_unusual = any(
            attribute(node, name, 0) > 0 for name in ("sliding_window_cache", "smooth_softmax")
        )
        if not (masks and input_at(node, 3)) or any(node.inputs[9:]) or is_unusual:
            return False
        heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
        counts = heads, kv_heads, kv_heads
        self.before(node)
        if input_at(node, 1) is None:
            packed = self._heads(operand(node, 0), sum(counts))
            queries, keys, values = self.node(
                "Split", packed, np.array(counts), outputs=3, axis=1
            ).outputs
        else:
            queries, keys, values = (self._heads(operand(node, n), x) for n, x in enumerate(counts))
        mask = masks[0]
        if (mask, node.graph) not in self._sizes:  # They are the same in every layer.
            self._sizes[mask, node.graph] = self._size(keys, 0), self._size(keys, 2)
        batch, tokens = self._sizes[mask, node.graph]
        if attribute(node, "do_rotary"):
            places = self._places(mask, tokens)
            queries, keys = (
                self._rotated(node, x, n, places) for x, n in ((queries, heads), (keys, kv_heads))
            )
        # transformers.js may give an empty cache a batch of 0.
        shape = self.op("Concat", batch, np.array([0, 0, 0]), axis=0)
        for index in (3, 4):
            node.replace_input_with(index, self.op("Reshape", operand(node, index), shape))
        keys, values = (
            self.op("Unsqueeze", x, np.array([2])) for x in self._cached(node, 3, keys, values)
        )
        # The heads of a group get an axis of their own, so that no key is repeated.
        by_token = self.op("Transpose", queries, perm=[0, 2, 1, 3])
        groups = self.op("Reshape", by_token, np.array([0, 0, kv_heads, heads // kv_heads, -1]))
        queries = self.op("Transpose", groups, perm=[0, 2, 3, 1, 4])
        bias = self._bias(mask, tokens, attribute(node, "local_window_size", -1))
        mixed = self._attend(
            node, queries, self.op("Transpose", keys, perm=[0, 1, 2, 4, 3]), values, bias
        )
        self._finish(node, self.op("Transpose", mixed, perm=[0, 3, 1, 2, 4]))
        return True

    def _heads(self, x: ir.Value, count: int) -> ir.Value:
        split = self.op("Reshape", x, np.array([0, 0, count, -1]))
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def _size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", x), np.array([axis]))

    def _cached(self, node: ir.Node, place: int, *new: ir.Value) -> list[ir.Value]:
        pasts = input_at(node, place), input_at(node, place + 1)
        whole = [
            self.op("Concat", a, b, axis=2) if a else b for a, b in zip(pasts, new, strict=True)
        ]
        for present, value in zip(node.outputs[1:], whole, strict=False):
            if present.name:
                self.replace(present, value)
        return whole

    def _attend(
        self,
        node: ir.Node,
        queries: ir.Value,
        keys: ir.Value,
        values: ir.Value,
        bias: ir.Value | None,
    ) -> ir.Value:
        scale: ir.Value | np.generic = np.float32(attribute(node, "scale", 0))
        if not scale:
            size = self.op("Cast", self._size(queries, -1), to=ir.DataType.FLOAT.value)
            scale = self.op("Pow", size, np.float32(-0.5))
        scores = self.op("MatMul", self.op("Mul", queries, scale), keys)
        if cap := np.float32(attribute(node, "softcap", 0)):
            scores = self.op("Mul", self.op("Tanh", self.op("Div", scores, cap)), cap)
        weights = self.op("Softmax", self.op("Add", scores, bias) if bias else scores, axis=-1)
        return self.op("MatMul", weights, values)

    def _finish(self, node: ir.Node, by_token: ir.Value) -> None:
        self.replace(node.outputs[0], self.op("Reshape", by_token, np.array([0, 0, -1])))

    def _rotated(self, node: ir.Node, x: ir.Value, heads: int, places: ir.Value) -> ir.Value:
        cos, sin = operand(node, 7), operand(node, 8)
        settings = {"interleaved": attribute(node, "rotary_interleaved", 0), "num_heads": heads}
        if cos.shape is not None and isinstance(half := cos.shape[-1], int):
            settings["rotary_embedding_dim"] = 2 * half
        return self.make_contrib(
            self.node("RotaryEmbedding", x, places, cos, sin, **settings)
        ).outputs[0]

    def _tail(self, x: ir.Value, count: ir.Value, axis: int) -> ir.Value:
        end = np.array([np.iinfo(np.int32).max])
        return self.op("Slice", x, self.op("Neg", count), end, np.array([axis]))

    def _new_places(self, mask: ir.Value, tokens: ir.Value) -> ir.Value:
        """Padding takes no position."""
        real = self.op("Cast", mask, to=ir.DataType.FLOAT.value)
        before = self.op("Mul", self.op("CumSum", real, np.int32(1), exclusive=1), real)
        return self.op("Cast", self._tail(before, tokens, 1), to=ir.DataType.INT64.value)

    def _new_bias(self, mask: ir.Value, tokens: ir.Value, window: int) -> ir.Value:
        """As [batch, 1, 1, tokens, all tokens]."""
        total = self.op("Cast", self.op("Squeeze", self._size(mask, 1)), to=ir.DataType.FLOAT.value)
        every = self.op("Range", np.float32(0), total, np.float32(1))
        ago = self.op(
            "Sub", self.op("Unsqueeze", self._tail(every, tokens, 0), np.array([1])), every
        )
        seen = self.op("GreaterOrEqual", ago, np.float32(0))
        if window > 0:
            seen = self.op("And", seen, self.op("Less", ago, np.float32(window)))
        real = self.op(
            "Unsqueeze", self.op("Cast", mask, to=ir.DataType.BOOL.value), np.array([1, 2, 3])
        )
        return self.op("Where", self.op("And", seen, real), np.float32(0), _MASKED)
