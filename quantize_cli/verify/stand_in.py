"""How far this machine can stand in for the target."""

from dataclasses import replace

import onnx_ir as ir

from quantize_cli.graph.imitations import IMITATED
from quantize_cli.plan.costs import COSTS, UNMEASURED, CostModel
from quantize_cli.plan.targets import Format, Target
from quantize_cli.runtime.processor import kernels_saturate, processor_kind
from quantize_cli.runtime.session import CPU, Machine, Optimize


def is_target(target: Target, machine: Machine) -> bool:
    """Whether a speed measured here is the target's."""
    if target.provider is not None:
        return machine.provider == target.provider
    return machine.provider == CPU and processor_kind() in target.processors


def checking_machine(target: Target, machine: Machine) -> Machine:
    """A file for the CPU is checked there, whichever provider calibrated it."""
    return machine if target.provider else replace(machine, provider=CPU)


def costs_for(target: Target, machine: Machine) -> CostModel:
    """Those of the target's processor. The portable target stands for this machine's."""
    is_here = target.is_portable and machine.provider == CPU
    return COSTS.get(processor_kind() if is_here else target.name, UNMEASURED)


def arithmetic_for(fmt: Format, machine: Machine) -> Optimize:
    """Real integer kernels wherever they give the target's numbers, or else imitated or exact."""
    if machine.provider != CPU:
        return "all"
    applies = {"always": True, "float16": fmt.half, "vnni": processor_kind() == "vnni"}
    for when, imitation in fmt.target.imitations:
        if applies[when]:
            return imitation
    if fmt.target.provider is not None:
        return "exact"
    overflows = kernels_saturate() and not fmt.target.pair_safe
    differs = overflows or (fmt.target.signed and processor_kind() != "arm")
    return "exact" if differs and fmt.precision.multiplies_bytes else "all"


def stand_in_notes(fmt: Format, machine: Machine) -> list[str]:
    target, notes = fmt.target, []
    if not is_target(target, machine):
        notes.append(f"Speed was not measured: a time here says nothing of one on {target.name}.")
    arithmetic = arithmetic_for(fmt, machine)
    if machine.device:
        notes.append(f"Accuracy was checked in {machine.device}, with no node left to the CPU.")
    elif arithmetic in IMITATED:
        notes.append(f"Accuracy for {target.name} was checked {IMITATED[arithmetic].how}.")
    elif arithmetic != "all":
        is_other = target.provider or target.signed
        why = "this is not its runtime" if is_other else "this CPU's kernels would saturate"
        notes.append(f"Accuracy for {target.name} was checked in exact arithmetic, since {why}.")
    return notes


def reference_arithmetic(model: ir.Model, usual: Optimize = "all") -> Optimize:
    """The Q/DQ that a source already has means exact arithmetic, where a kernel might saturate."""
    has_qdq = any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes())
    return "exact" if has_qdq else usual
