"""Tensors whose channels share their factors, and the nodes that must change with them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.self_gates import SelfGate
from quantize_cli.numerics.tensors import Array


@dataclass
class ChannelGroup:
    axes: dict[ir.Value, int] = field(default_factory=dict)
    """Each tensor's channel axis: 1 or -1."""
    widths: dict[ir.Value, int] = field(default_factory=dict)
    links: list[tuple[ir.Value, int, ir.Value]] = field(default_factory=list)
    """From this channel on, the first tensor has the channels of the second."""
    gates: dict[ir.Value, SelfGate] = field(default_factory=dict)
    """By their inputs, which may lie outside the group."""
    readers: dict[ir.Node, None] = field(default_factory=dict)
    writers: dict[ir.Node, None] = field(default_factory=dict)
    constants: dict[tuple[ir.Node, int], None] = field(default_factory=dict)
    """Inputs, with channels last, that are to be divided by the factor."""
    ceilings: dict[ir.Value, float] = field(default_factory=dict)
    """Outputs of ReLU6 and its like: only channels that stay under the limit may grow."""
    passed: list[ir.Value] = field(default_factory=list)
    """Tensors inside an attention, which change too but hold their channels on two axes."""
    folds: bool = True

    @cached_property
    def places(self) -> dict[ir.Value, Array]:
        """For each tensor, which of the group's channels it holds."""
        starts = np.cumsum([0, *self.widths.values()])
        labels = np.arange(starts[-1])
        own = dict(zip(self.widths, np.split(labels, starts[1:-1]), strict=True))
        pairs = [(own[x][start:][: len(own[part])], own[part]) for x, start, part in self.links]
        while any((one != other).any() for one, other in pairs):
            for one, other in pairs:
                one[:] = other[:] = np.minimum(one, other)
        labels[:] = np.unique(labels, return_inverse=True)[1]
        return own

    @cached_property
    def channels(self) -> int:
        return 1 + max(int(x.max()) for x in self.places.values())
