"""Rewrites a model to go on with the selected tokens only.

Each token axis has a stage: the number of selections that it has been through. Where axes of
different stages meet, the older is gathered to match. That one rule cuts the residual stream, masks
of any shape, position biases and rotary tables. With merging, hidden states are averaged instead.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import Builder, constant, is_op, name_of, remove_unused
from quantize_cli.graph.rewrite import operand
from quantize_cli.prune import tome as merging
from quantize_cli.prune.attention import MASK_INPUT, Attention, Mask
from quantize_cli.prune.axes import Link, LinkKind
from quantize_cli.prune.lengths import Length, declare, integers, report_original, resize, size_of
from quantize_cli.prune.probe import Dims, Probe
from quantize_cli.prune.selection import (
    HIDDEN_BELOW,
    KeptTokens,
    Policy,
    real_tokens,
    select_tokens,
)
from quantize_cli.prune.stream import Stream, is_softmax_weighted


def shorten(
    model: ir.Model,
    layers: Sequence[Attention],
    stream: Stream,
    probe: Probe,
    policy: Policy,
    fixed_length: int | None,
) -> list[ir.Value]:
    """Drop tokens, in place, from the result of each of these attention layers.

    Returns the integer tensors that say which tokens are kept, and where the others go.
    """
    rewriter = _Rewriter(model, probe, stream, policy)
    nodes = list(model.graph)
    pruned = {layer.product: layer for layer in layers}
    masks = {layer.product: [m for m in layer.masks if _may_hide(m, probe)] for layer in layers}
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        rewriter.match_inputs(node)
        if following is None:
            rewriter.builder.at_end(model.graph)
        else:
            rewriter.builder.before(following)
        if node in pruned:
            rewriter.prune(pruned[node], masks[node], fixed_length)
        if policy.merge:
            rewriter.count_merged(node)
        else:
            rewriter.scale_sum(node)
    remove_unused(model)
    return rewriter.decisions()


def _may_hide(mask: Mask, probe: Probe) -> bool:
    dims = probe.dims(mask.value)
    if not dims or max(dims[-1]) == 1:
        return False
    bias = constant(mask.value) if mask.kind == "added" else None
    return bias is None or bool(np.min(bias) <= HIDDEN_BELOW)


class _Rewriter:
    def __init__(self, model: ir.Model, probe: Probe, stream: Stream, policy: Policy) -> None:
        self.builder = Builder(model)
        self._links, self._policy = stream.links, policy
        self._probe = Probe(dict(probe.shapes), probe.outputs, probe.batch)
        self._selections: list[KeptTokens] = []
        self._merges: list[merging.Merge] = []
        self._contexts: set[ir.Value] = set()
        self._lengths: list[Length] = []
        """By stage."""
        self._stages: dict[ir.Value, dict[int, int]] = {}
        self._cuts: dict[tuple[ir.Value, int, int, int, bool], ir.Value] = {}

    def decisions(self) -> list[ir.Value]:
        values = [x.indices for x in self._selections] + [x.homes for x in self._merges]
        for value in values:
            value.type = ir.TensorType(ir.DataType.INT64)
        return values

    def match_inputs(self, node: ir.Node) -> None:
        """Bring the node's inputs to one stage on each token axis, and repair what it states."""
        if is_op(node, "Shape") and (value := operand(node, 0)) in self._stages:
            original = dict.fromkeys(self._stages[value], self._lengths[0])
            report_original(self.builder, node, len(self._dims(value)), original)
        links, carried = self._links.get(node, ()), {}
        for link in links:
            stage = self._match(node, link)
            if link.output is not None:
                carried[link.output] = stage
        if carried:
            self._stages.update(dict.fromkeys(node.outputs, carried))
            resize(self.builder, node, self._probe, self._lengths_at(carried))
            if self._has(node, "rest"):
                node.outputs[0].shape = None

    def prune(self, layer: Attention, masks: Sequence[Mask], fixed_length: int | None) -> None:
        """Gather the attention's result. That equals gathering after the residual Add, and
        spares the dropped tokens the output projection as well."""
        builder, context, policy = self.builder, layer.context, self._policy
        readers = list(context.uses())
        weights = layer.expose_weights(builder.fresh("attention"))
        if not self._lengths:
            self._lengths.append(fixed_length or size_of(builder, weights, 3))
        real = real_tokens(builder, masks, weights)
        distances = None
        if policy.merge:
            distances = merging.squared_distances(builder, layer.likeness(builder, self._probe))
        selection = select_tokens(
            builder, weights, real, self._lengths[-1], policy, len(self._selections), distances
        )
        self._selections.append(selection)
        self._lengths.append(selection.length)
        rank = len(self._dims(context))
        if distances is not None:
            self._contexts.add(context)
            earlier = self._merges[-1] if self._merges else None
            self._merges.append(
                merging.merge_dropped(
                    builder, distances, real, selection, earlier, policy.keep_first
                )
            )
        shorter = self._cut(context, rank - 2, len(self._selections), rank, policy.merge)
        for reader, index in readers:
            reader.replace_input_with(index, shorter)

    def count_merged(self, node: ir.Node) -> None:
        """Where the node combines tokens, make each count for all that it stands for."""
        if not is_op(node, "Attention", "Softmax", "ReduceSum", "ReduceMean"):
            return
        source = operand(node, int(is_op(node, "Attention")))
        dims, stages = self._dims(source), self._stages.get(source, {})
        if not stages or dims[0] != self._probe.batch:
            return
        for link in self._links[node]:
            axis = link.inputs.get(int(is_op(node, "Attention")))
            if link.kind == "apart" or axis is None or not stages.get(axis):
                continue
            counts = self._merges[stages[axis] - 1].counts
            if is_op(node, "Attention"):
                merging.count_in_attention(self.builder, counts, node)
            elif not (is_op(node, "ReduceSum") and is_softmax_weighted(source)):
                if self._has(source.producer(), "rest"):
                    ends = integers(1), integers(np.iinfo(np.int64).max), integers(2)
                    counts = self.builder.before(node).op("Slice", counts, *ends)
                merging.count_in(self.builder, counts, node, axis, len(dims))

    def scale_sum(self, node: ir.Node) -> None:
        """Make a sum over the kept tokens stand for one over all, which its divisor counts."""
        if not (is_op(node, "ReduceSum") and self._has(node, "pool")):
            return
        total, summed = node.outputs[0], operand(node, 0)
        if is_softmax_weighted(summed):
            return
        shape = integers(-1, *[1] * (len(self._dims(total)) - 1))
        factor = self._selections[0].thinning
        for selection in self._selections[1 : max(self._stages[summed].values())]:
            factor = self.builder.op("Mul", factor, selection.thinning)
        factor = self.builder.op("Reshape", factor, shape)
        factor = self.builder.op("Cast", factor, to=total.dtype or ir.DataType.FLOAT)
        scaled = self.builder.node("Mul", None, factor)
        self.builder.replace(total, scaled.outputs[0])
        scaled.replace_input_with(0, total)

    def _has(self, node: ir.Node | None, kind: LinkKind) -> bool:
        return node is not None and any(x.kind == kind for x in self._links.get(node, ()))

    def _match(self, node: ir.Node, link: Link) -> int:
        stage = max(self._stage(operand(node, i), axis) for i, axis in link.inputs.items())
        for index, axis in link.inputs.items():
            value = operand(node, index)
            if self._stage(value, axis) < stage:
                is_mask = is_op(node, "Attention") and index == MASK_INPUT
                rank = 4 if is_mask else len(self._dims(node.outputs[0]))
                self.builder.before(node)
                mean = self._policy.merge and self._is_residual(node, value, axis)
                node.replace_input_with(index, self._cut(value, axis, stage, rank, mean))
        return stage

    def _is_residual(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        """Whether `value` is hidden states that are added to shorter ones: no mask or table."""
        dims = self._dims(value)
        whole = dims == self._dims(node.outputs[0]) and dims[0] == self._probe.batch
        floats = value.dtype is None or value.dtype.is_floating_point()
        by_token = len(self._links[node]) == 1 and 0 < axis == len(dims) - 2
        return is_op(node, "Add", "Sub", "Sum") and whole and floats and by_token

    def _cut(self, value: ir.Value, axis: int, stage: int, rank: int, mean: bool) -> ir.Value:
        """`value` at this stage on one axis. It is broadcast to `rank` axes, batch first."""
        key = (value, axis, stage, rank, mean)
        if key not in self._cuts:
            result = self._cuts[key] = (self._average if mean else self._gather)(*key[:4])
            declare(result, {axis: self._lengths[stage]})
            self._stages[result] = {**self._stages.get(value, {}), axis: stage}
            self._probe.shapes[name_of(result)] = self._dims(value)
        return self._cuts[key]

    def _average(self, value: ir.Value, axis: int, stage: int, rank: int) -> ir.Value:
        result = value
        for merge in self._merges[self._stage(value, axis) : stage]:
            result = merging.averaged(
                self.builder, merge, result, rank, value not in self._contexts
            )
        result.shape = value.shape
        return result

    def _gather(self, value: ir.Value, axis: int, stage: int, rank: int) -> ir.Value:
        builder, dims = self.builder, self._dims(value)
        indices = self._selections[self._stage(value, axis)].indices
        for later in self._selections[self._stage(value, axis) + 1 : stage]:
            indices = builder.op("GatherElements", indices, later.indices, axis=1)
        result = value
        if len(dims) < rank or dims[0] != self._probe.batch:
            ones = integers(*[1] * (rank - 1))
            batch = builder.op("Concat", size_of(builder, indices, 0), ones, axis=0)
            result = builder.op("Expand", value, batch)
        broadcast = result is not value
        result = _take(builder, result, axis + rank - len(dims), rank, indices)
        result.type, result.shape = value.type, None if broadcast else value.shape
        return result

    def _stage(self, value: ir.Value, axis: int) -> int:
        return self._stages.get(value, {}).get(axis, 0)

    def _dims(self, value: ir.Value) -> Dims:
        """As in the original model, whose axes the links count, even for a broadcast cut."""
        return self._probe.dims(value) or ()

    def _lengths_at(self, stages: Mapping[int, int]) -> dict[int, Length]:
        return {axis: self._lengths[stage] for axis, stage in stages.items()}


def _take(builder: Builder, value: ir.Value, axis: int, rank: int, indices: ir.Value) -> ir.Value:
    """Each sample's own `indices` along one axis."""
    rows = builder.op("Unsqueeze", indices, integers(2))
    if axis == 1:
        return builder.op("GatherND", value, rows, batch_dims=1)
    swap = [{1: axis, axis: 1}.get(other, other) for other in range(rank)]
    taken = builder.op("GatherND", builder.op("Transpose", value, perm=swap), rows, batch_dims=1)
    return builder.op("Transpose", taken, perm=swap)
