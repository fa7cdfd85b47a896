"""The float model with its layers, and what is decided about them before calibration."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import onnx_ir as ir

from quantize_cli.graph.edit import name_of
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.choose import apply_overrides
from quantize_cli.plan.costs import CostModel
from quantize_cli.plan.flat_tails import Span
from quantize_cli.plan.layers import Layer, find_layers
from quantize_cli.plan.overrides import Overrides
from quantize_cli.plan.placement import place
from quantize_cli.plan.scope import nearest
from quantize_cli.plan.targets import Format
from quantize_cli.plan.types import Choice, Choices, Plan

ROTATION = "rotation"
Rescalings: TypeAlias = Mapping[str, tuple[Array | None, Array | None]]
"""For a layer whose input x became (x - shift) / scale: that scale and shift."""


@dataclass(frozen=True)
class Draft:
    model: ir.Model
    layers: Mapping[str, Layer]
    choices: Choices
    """Before the overrides."""
    excluded: frozenset[str]
    overrides: Overrides
    format: Format
    notes: tuple[str, ...]
    per_token: frozenset[str] = frozenset()
    """The layers that rescaling found to need per-token scales."""
    errors: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """What rescaling measured at a dense layer's output, by layer and integer precision."""
    needless_if_rotated: Mapping[str, Array] = field(default_factory=dict)
    """The smoothing scales that take a node of their own, and add little to a rotation."""
    refinements: Mapping[str, int] = field(default_factory=dict)
    precautions: Choices = field(default_factory=dict)
    """Those that a search may take back. The layers are calibrated as if there were none."""
    unsafe_in_half: frozenset[str] = frozenset()
    """The tensors that would overflow or vanish in float16."""
    rescalings: Rescalings = field(default_factory=dict)
    spans: Mapping[str, Span] = field(default_factory=dict)
    """Of the tensors whose flat tails rescaling has moved."""

    @property
    def is_rotated(self) -> bool:
        return ROTATION in self.refinements

    def rewritten(self, model: ir.Model, refinements: Mapping[str, int]) -> Self:
        counts = {**self.refinements, **refinements}
        return replace(self, model=model, layers=find_layers(model), refinements=counts)

    def leading(self, choices: Choices) -> dict[str, Choice]:
        """Without the layers that take the choice of their copy in another branch."""
        return {name: c for name, c in choices.items() if not self._follows(name, choices)}

    def paired(self, choices: Choices) -> dict[str, Choice]:
        return {name: choices[self._follows(name, choices) or name] for name in choices}

    def _follows(self, name: str, choices: Choices) -> str | None:
        leader = self.layers[name].follows
        is_free = leader is not None and not (choices[name].pinned or choices[leader].pinned)
        return leader if is_free else None

    def with_overrides(self, choices: Choices) -> dict[str, Choice]:
        return apply_overrides(choices, self.layers, self.overrides, self.format)

    def widest_plan(self) -> Plan:
        """Raising a layer's precision only takes tensors out of this plan."""
        static = {n: c for n, c in self.with_overrides(self.choices).items() if c.spec.static_bits}
        choices = {**self.choices, **static}
        return place(self.model, self.layers, choices, self.format.target, self.excluded)

    def fixed_scales(self) -> dict[str, tuple[float, int]]:
        """The 16-bit scales and zero points that the target lays down, by tensor."""
        fixed, nodes = self.format.target.fixed_16_bit, self.model.graph.all_nodes()
        return {name_of(n.outputs[0]): fixed[n.op_type] for n in nodes if n.op_type in fixed}

    def check_overrides(self) -> None:
        overrides = self.overrides
        if not (overrides.precision or overrides.tensors):
            return
        nodes = {name_of(node) for node in self.model.graph.all_nodes()}
        for name in overrides.precision:
            if name not in nodes:
                hint = nearest(name, self.layers)
                raise overrides.error(f"the model has no node {name!r}. {hint}")
        plan = self.widest_plan()
        tensors = [*plan.calibrated, *plan.shared]
        for name in overrides.tensors:
            if name not in tensors:
                raise overrides.error(
                    f"{name!r} is not a tensor that gets a range. "
                    f"{nearest(name, tensors, 'A JSON or HTML report lists those that do.')}"
                )


def choices_for_speed(
    draft: Draft,
    work: Mapping[str, float],
    costs: CostModel,
    fuse_bias: bool,
    token_by_token: Collection[str],
) -> dict[str, Choice]:
    """The draft's choices, now that each layer's work is known."""
    choices = {**draft.choices, **dict.fromkeys(draft.per_token, Choice("per-token"))}
    choices |= draft.precautions
    if draft.format.own_operators and draft.format.precision.static_bits == 8:
        free = (n for n in token_by_token if choices[n].spec.is_integer and not choices[n].pinned)
        # On one row, MatMulNBits is as fast as the int8 kernel, and it has half of the error.
        choices |= dict.fromkeys(free, Choice(draft.format.eight_bits))
    for name, layer in draft.layers.items() if fuse_bias else ():
        if choices[name].spec.static_bits == 8 and costs.gains_by_fused_bias(layer, work[name]):
            choices[name] = replace(choices[name], fuse_bias=True)
    return draft.with_overrides(choices)
