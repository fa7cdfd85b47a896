"""What each target asks of a file, as a table that can be run on any tool's output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from quantize_cli.audit import checks, units
from quantize_cli.audit.checks import Offenders, Subject
from quantize_cli.graph.edit import name_of
from quantize_cli.plan.targets import TARGETS

_NAMES_SHOWN = 4


class Rule(NamedTuple):
    offenders: Callable[[Subject], Offenders]
    message: str
    reported_as: str | None = None
    """Its name in reports, where it is one target's version of a rule that others have too."""


_SATURATES = "weights must be pair-safe, or they saturate on x86 without VNNI"

# fmt: off
RULES = {
    "pair-safe": Rule(checks.saturating_weights, _SATURATES),
    "pair-safe-by-position": Rule(checks.saturating_weights_in_openvino, _SATURATES, "pair-safe"),
    "activation-product": Rule(checks.quantized_activation_products,
        "a product of two activations must stay float, or it saturates on x86 without VNNI"),
    "unsigned": Rule(checks.signed_activations,
        "8-bit activations must be uint8; on x86, int8 falls back to float or saturates",
        "activation-type"),
    "signed": Rule(checks.unsigned_activations,
        "8-bit activations must be int8, which ARM's symmetric kernels take", "activation-type"),
    "web-types": Rule(checks.types_outside_the_web,
        "quantized activations must have 8 bits, or no integer kernel runs them", "types"),
    "whole-blocks": Rule(checks.partial_blocks, "a weight's last block must not be partial"),
    "narrow-constants": Rule(checks.narrow_constants,
        "a constant of 8 bits or fewer may feed only DequantizeLinear"),
    "matmul-activations": Rule(checks.wide_activation_products,
        "the second of two 16-bit activations in a MatMul must be narrowed, as the device does"),
    "same-scales": Rule(checks.rescaled_copies,
        "Resize and GatherElements must have the same scale on their input and output"),
    "weight-axis": Rule(checks.wrong_axes, "a weight's scales must run along its output channels"),
    "operators": Rule(checks.integer_operators,
        "quantization must be written as Q/DQ, with no QLinear, Integer or Dynamic operator"),
    "constant-scales": Rule(checks.computed_scales, "scales and zero points must be constants"),
    "per-tensor-activations": Rule(checks.per_channel_activations,
        "only weights may have a scale for each channel"),
    "types": Rule(checks.types_outside_tensorrt,
        "tensors must be int8 or fp8, or int4 for weights in blocks"),
    "zero-point": Rule(checks.zero_points, "zero points must be 0"),
    "float-bias": Rule(checks.quantized_biases, "biases must be float", "bias-type"),
    "placement": Rule(checks.misplaced_pairs,
        "Q/DQ belongs only on the inputs of weighted layers and the residual input of an Add"),
    "static-shapes": Rule(checks.dynamic_shapes, "shapes must be static"),
    "control-flow": Rule(checks.control_flow, "If, Loop and Scan are not supported"),
    "unsigned-8-or-16": Rule(checks.types_outside_qnn,
        "activations must be uint8 or uint16", "activation-type"),
    "range": Rule(checks.narrow_ranges, "an activation's range must be at least 1e-4"),
    "whole-units": Rule(units.broken_units,
        "a node that computes on floats needs a DQ on each input and a Q on each output"),
    "unit-type": Rule(units.mixed_units,
        "a node's inputs and outputs must have one activation type"),
    "int32-bias": Rule(checks.biases_outside_int32,
        "the biases of Conv, Gemm and normalizations must be int32", "bias-type"),
    "layer-norm": Rule(checks.unfit_layer_norms,
        "a LayerNormalization needs an 8-bit gain, and a bias"),
    "scalar-factors": Rule(checks.bare_factors,
        "a constant that scales a MatMul's result needs an axis, or it may be dropped"),
    "erf": Rule(checks.spelled_out_gelus, "Erf is not supported, so GELU must be one node"),
    "matmul-weights": Rule(checks.per_channel_matmuls, "a MatMul's weight must have one scale"),
    "fixed-scales": Rule(checks.free_16_bit_scales,
        "in 16 bits, Sigmoid needs scale 1/65536 and zero point 0, and Tanh 1/32768 and 32768"),
}
# fmt: on


@dataclass(frozen=True)
class Violation:
    rule: str
    message: str
    names: tuple[str, ...] = ()
    """The nodes or inputs that break the rule."""

    def __str__(self) -> str:
        hidden = len(self.names) - _NAMES_SHOWN
        shown = ", ".join(self.names[:_NAMES_SHOWN]) + (f" and {hidden:,} more" * (hidden > 0))
        return f"{self.message}: {shown}" if shown else self.message


def violations(model: ir.Model, target: str) -> list[str]:
    """One line for each rule of the target that the model breaks."""
    return [str(violation) for violation in broken_rules(Subject(model, TARGETS[target]))]


def broken_rules(subject: Subject) -> list[Violation]:
    found = [] if subject.is_quantized else [Violation("quantized", "nothing is quantized")]
    for key in subject.target.rules.split():
        check, message, name = RULES[key]
        if offenders := tuple(map(name_of, check(subject))):
            found.append(Violation(name or key, message, offenders))
    return found
