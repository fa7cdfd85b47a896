"""The quantized model for any choice of precisions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.emit import emit
from quantize_cli.emit.half import compute_in_float16
from quantize_cli.emit.ort_cpu.channel_padding import pad_channels
from quantize_cli.emit.ort_cpu.integer_attention import score_in_integers
from quantize_cli.emit.ort_cpu.patches import multiply_patches
from quantize_cli.emit.ort_cpu.resize_copies import resize_by_copies
from quantize_cli.emit.ort_cpu.stem import widen_stems
from quantize_cli.plan.costs import Times
from quantize_cli.plan.draft import Draft
from quantize_cli.plan.fused_attention import fusable_attentions
from quantize_cli.plan.placement import place
from quantize_cli.plan.types import Choices, Plan, RoundedLayer
from quantize_cli.result import FrontierPoint
from quantize_cli.rounding.rounder import Rounder


@dataclass(frozen=True)
class Quantized:
    model: ir.Model
    plan: Plan
    rounded: Mapping[str, RoundedLayer]
    kept_wide: Sequence[str] = ()
    """The nodes of a float16 model whose values need float32."""
    padded: bool = False


@dataclass(frozen=True)
class Quantizer:
    draft: Draft
    ranges: Ranges
    rounder: Rounder
    work: Mapping[str, float]
    """Each layer's multiplications for one call."""
    times: Times
    any_operator: bool = False
    """Whether the form lets onnxruntime's CPU provider get other nodes than plain Q/DQ."""
    pads_channels: bool = False
    integer_attention: frozenset[str] = frozenset()
    """The Softmax nodes whose scores come from an integer product."""

    @property
    def may_rewrite(self) -> bool:
        """Whether layers and attention may take the forms that suit onnxruntime's CPU kernels."""
        fmt = self.draft.format
        suits = fmt.target.processors and fmt.precision.multiplies_bytes and not fmt.half
        return bool(self.any_operator and suits)

    def finished(self, choices: Choices) -> Quantized:
        """With the rewrites that change only its speed, and that a search need not see."""
        quantized = self.build(choices)
        if not self.any_operator:
            return quantized
        resize_by_copies(quantized.model)
        if not self.pads_channels:
            return quantized
        padded = pad_channels(quantized.model)
        return replace(quantized, padded=widen_stems(quantized.model) or padded)

    def build(self, choices: Choices) -> Quantized:
        model, layers, target = self.draft.model, self.draft.layers, self.draft.format.target
        choices = self.draft.paired(choices)
        plan = place(model, layers, choices, target, self.draft.excluded)
        if self.may_rewrite and self.draft.format.own_operators:
            apart = self.integer_attention | self.draft.excluded
            fusable = fusable_attentions(model, layers, choices)
            plan = replace(plan, fused={name: x for name, x in fusable if name not in apart})
        rounded = self.rounder.round_all(choices, self.ranges)
        written = emit(model, layers, plan, self.ranges, rounded)
        if self.may_rewrite:
            multiply_patches(written, model, plan)
        if self.integer_attention:
            score_in_integers(written, self.integer_attention)
        if not self.draft.format.half:
            return Quantized(written, plan, rounded)
        kept = self.draft.excluded | (layers.keys() - rounded.keys())
        unsafe, cache = self.draft.unsafe_in_half, self.draft.format.half_cache
        wide = compute_in_float16(written, rounded, kept, unsafe, cache)
        return Quantized(written, plan, rounded, wide)


@dataclass(frozen=True)
class Allocation:
    """The best choices so far, and what is to be said of them."""

    quantizer: Quantizer
    choices: Choices
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    doubts: tuple[str, ...] = ()
    """Warnings that part of the model was never checked."""
    alone_db: Mapping[str, float] = field(default_factory=dict)
    """The model's SQNR with just that layer quantized, where a search measured it."""
    runs: int = 0
    frontier: tuple[FrontierPoint, ...] = ()
    refitted: tuple[int, ...] = ()
    """The stages in which rounding on quantized inputs was kept."""
    safer: Callable[[float], "Allocation"] | None = None
    """Allocates again, given how many times too much harm the check found."""

    def is_like(self, other: "Allocation") -> bool:
        return self.quantizer is other.quantizer and self.choices == other.choices

    def with_choices(self, changes: Choices) -> "Allocation":
        """What the user has fixed stays as it is."""
        free = {name: x for name, x in changes.items() if not self.choices[name].pinned}
        return replace(self, choices={**self.choices, **free})

    def with_ranges(self, **changes: Any) -> "Allocation":
        ranges = replace(self.quantizer.ranges, **changes)
        return replace(self, quantizer=replace(self.quantizer, ranges=ranges))
